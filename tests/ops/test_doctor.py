import functools
import json
from dataclasses import replace

import mlx.core as mx
import pytest
from click.testing import CliRunner

from pmetal.cli.main import main
from pmetal.ops import causal, causal_check, check, logprob, registry
from tests.emulator import as_gpu, forget_choices


def doctor(*flags):
    return CliRunner().invoke(main, ["doctor", *flags])


@pytest.fixture(autouse=True)
def short_attention(monkeypatch):
    short = functools.partial(causal_check.check_backward, queries=17, keys=29)
    monkeypatch.setattr(causal_check, "check_backward", short)


@pytest.fixture
def few_variants(monkeypatch):
    variants = {name: kernel.variants[:1] for name, kernel in registry.KERNELS.items()}
    for name, few in (variants | {"logprob": [logprob.variant(mx.float32, True)]}).items():
        monkeypatch.setitem(registry.KERNELS, name, replace(registry.KERNELS[name], variants=few))


def test_on_a_cpu_it_says_that_no_kernel_ran():
    with mx.stream(mx.cpu):
        text, report = doctor(), json.loads(doctor("--json").stdout)
    assert text.exit_code == 0 and "Metal kernels were not run" in text.stdout
    assert "GFLOP/s" in text.stdout and f"mlx {mx.__version__}" in text.stdout
    assert report["trials"] == [] and set(report["kernels"].values()) == {"twin"}
    assert "twin" not in text.stdout and report["attention_backward"] == []
    assert report["blas"]["gflops"] > 0


def test_on_a_gpu_every_variant_is_checked_and_right():
    with as_gpu(with_checks=True):
        result = doctor("--json")
    report = json.loads(result.stdout)
    assert [trial["fault"] for trial in report["trials"]] == [None] * 37
    assert [case["fault"] for case in report["attention_backward"]] == [None] * 4
    assert result.exit_code == 0 and report["ok"] and set(report["kernels"].values()) == {"metal"}


def test_a_wrong_kernel_is_named_and_exits_1(few_variants, mutate):
    mutate("logprob", "entropies[row] = log_mass", "entropies[row] = 0.0f * INFINITY")
    with as_gpu(with_checks=True):
        text, as_json = doctor(), doctor("--json")
    assert text.exit_code == as_json.exit_code == 1 and not json.loads(as_json.stdout)["ok"]
    assert text.stdout.count("WRONG") == 1 and "logprob: fallback, sample: metal" in text.stdout
    assert "wrong on this machine: logprob." in text.stderr


def test_a_wrong_attention_gradient_exits_1(few_variants, monkeypatch):
    attend = causal._attend
    monkeypatch.setattr(
        causal, "_attend", lambda q, k, *rest: attend(q, mx.stop_gradient(k), *rest)
    )
    with as_gpu(with_checks=True):
        text, as_json = doctor(), doctor("--json")
    assert text.exit_code == as_json.exit_code == 1 and not json.loads(as_json.stdout)["ok"]
    assert text.stdout.count("WRONG") == 4 and "attention gives wrong gradients" in text.stderr


def test_a_slow_kernel_is_no_failure_and_a_second_check_can_restore_it(few_variants):
    with as_gpu(with_checks=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(check, "speedup", lambda kernel, variant: 0.5)
            result = doctor()
        assert result.exit_code == 0 and result.stdout.count("0.50x   slower") == len(
            registry.KERNELS
        )
        assert set(registry.choices().values()) == {"twin"}
        doctor()
        forget_choices()
        assert set(registry.choices().values()) == {"metal"}
