import io
import math
import shutil
from dataclasses import replace

import mlx.core as mx
import pytest

from pmetal.errors import InputError
from pmetal.ops import check, dispatch, logprob, metal, registry
from pmetal.ops.check import speedup as timed_speedup
from pmetal.ops.logprob import token_logprobs
from tests.emulator import as_gpu, forget_choices, pretend_mac

WRONG = ("entropies[row] = log_mass -", "entropies[row] = log_mass +")
UNIFORM = -math.log(600)


@pytest.fixture
def launches():
    with as_gpu(with_checks=True) as counted:
        yield counted


def use_logprob():
    logprobs, entropies, _ = token_logprobs(mx.zeros((1, 600)), mx.array([1]), 1.0, True)
    assert (logprobs.item(), entropies.item()) == pytest.approx((UNIFORM, -UNIFORM))


def test_a_cpu_uses_the_fallbacks_and_refuses_to_require_the_kernel():
    with mx.stream(mx.cpu):
        assert registry.choices() == dict.fromkeys(registry.KERNELS, "twin")
        with pytest.raises(InputError, match="needs an Apple GPU"):
            registry.require_fused_logp()


def test_right_and_fast_kernels_are_chosen_in_silence(launches, caplog):
    registry.check_kernels()
    assert launches == dict.fromkeys(registry.KERNELS, 2) | {"attention": 4}  # it has two bodies
    assert registry.choices() == dict.fromkeys(registry.KERNELS, "metal")
    registry.require_fused_logp()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("edit", "speedup", "reason"),
    [
        (WRONG, 2.0, "differs from plain MLX"),
        (("entropies[row] = log_mass", "entropies[row] = 0.0f * INFINITY"), 2.0, "differs"),
        (("const uint me", "const uint me me"), 2.0, "does not run: .*error:"),
        (("", ""), 0.8, "0.80 times the speed"),
    ],
)
def test_a_failing_kernel_is_replaced_by_its_fallback_with_one_line(
    mutate, monkeypatch, caplog, edit, speedup, reason
):
    mutate("logprob", *edit)
    with as_gpu(with_checks=True) as launches, monkeypatch.context() as patch:
        patch.setattr(check, "speedup", lambda _, v: speedup if v.kernel == "logprob" else 2.0)
        use_logprob()
        launches.clear()
        use_logprob()
        assert not launches
        assert registry.choices() == dict.fromkeys(registry.KERNELS, "metal") | {"logprob": "twin"}
        with pytest.raises(InputError, match=reason):
            registry.require_fused_logp()
    (line,) = caplog.messages
    assert "logprob kernel" in line and "\n" not in line


def test_a_check_is_remembered_until_the_chip_mlx_or_the_source_changes(launches, mutate):
    def is_checked():
        forget_choices()
        launches.clear()
        dispatch.choose(logprob.KERNEL, logprob.variant(mx.float32, True))
        return bool(launches)

    assert is_checked() and not is_checked()
    with pretend_mac(device_info=lambda: {"device_name": "Apple M9"}):
        assert is_checked()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "__version__", "9.9")
        assert is_checked()
    for record in dispatch.cache_folder().glob("kernels/*"):
        record.write_text('{"speedup": "fast"}')
    assert is_checked() and not is_checked()
    mutate("logprob", *WRONG)
    assert is_checked()


def test_an_unwritable_cache_does_not_stop_a_run(launches):
    (dispatch.cache_folder() / "kernels").write_text("a file, where the folder should be")
    use_logprob()
    assert launches["logprob"] == 3


@pytest.mark.parametrize(
    "wrap", [lambda function: function, mx.checkpoint], ids=["grad", "checkpoint"]
)
def test_first_use_may_be_inside_a_backward_pass(launches, wrap):
    @mx.custom_function
    def chosen(logits):
        return token_logprobs(logits, mx.array([1]), 1.0)[0]

    @chosen.vjp
    def _(logits, cotangent, output):
        return cotangent[:, None] * token_logprobs(logits, mx.array([1]), 1.0, True)[2]

    gradient = mx.grad(wrap(lambda x: chosen(2 * x).sum()))(mx.zeros((1, 10)))
    assert gradient[0, :2].tolist() == pytest.approx([-0.2, 1.8])
    assert launches["logprob"] >= 6 and not dispatch.replaced


def test_the_kernel_has_run_before_the_cpu_is_given_its_fallback(monkeypatch):
    results, pending = [], io.StringIO()

    def lazy_kernel(*arguments):
        results.extend(logprob.fallback(*arguments))
        return results

    def fallback(*arguments):
        mx.export_to_dot(pending, *results)
        return logprob.fallback(*arguments)

    kernel = replace(logprob.KERNEL, fused=lazy_kernel, fallback=fallback)
    template = dict(logprob.variant(mx.float32, False).template)
    check._errors(kernel, kernel.random_arguments(template, 1, False))
    assert pending.getvalue() and "->" not in pending.getvalue()


def test_a_check_leaves_the_runs_random_numbers_alone(launches):
    mx.random.seed(0)
    expected = mx.random.uniform().item()
    mx.random.seed(0)
    registry.check_kernels()
    assert mx.random.uniform().item() == expected


@pytest.mark.parametrize("kernel", registry.KERNELS)
def test_speedup_is_the_fallbacks_time_over_the_kernels(monkeypatch, kernel):
    clock = [0.0]

    def costing(seconds):
        def function(*arguments):
            assert len(arguments[0]) == 32
            clock[0] += seconds
            return arguments[0]

        return function

    kernel = replace(registry.KERNELS[kernel], fused=costing(2), fallback=costing(6))
    monkeypatch.setattr(check, "perf_counter", lambda: clock[0])
    assert timed_speedup(kernel, kernel.variants[0]) == 3


def test_the_source_is_found_inside_an_installed_package(tmp_path, monkeypatch, request):
    in_checkout = metal.source("sample")
    shutil.copytree(request.config.rootpath / "kernels", tmp_path / "pmetal/ops/kernels")
    monkeypatch.setattr(metal, "__file__", str(tmp_path / "pmetal/ops/metal.py"))
    assert metal.source("sample") == in_checkout
