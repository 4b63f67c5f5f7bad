import resource
from types import SimpleNamespace

import mlx.core as mx
import pytest

import pmetal
from pmetal import blas
from pmetal.ops import device
from tests.emulator import CHIP, as_gpu, pretend_mac
from tests.tiny import checkpoint


@pytest.fixture(autouse=True)
def cache_limit_restored():
    mx.synchronize()  # a GPU frees an earlier test's arrays late
    limit = mx.set_cache_limit(0)
    yield
    mx.set_cache_limit(limit)


def test_a_mac_reports_metals_working_set_and_wires_it():
    wired = []
    with pretend_mac(set_wired_limit=wired.append):
        assert device.on_gpu() and device.name() == "Emulated Apple GPU (Metal)"
        device.prepare(8 << 30)
        assert wired == [device.working_set_bytes()] == [CHIP["max_recommended_working_set_size"]]
    assert mx.set_cache_limit(0) == (8 << 30) // device.CACHE_SHARE


@pytest.mark.parametrize(
    ("settings", "limit"),
    [({}, CHIP["max_recommended_working_set_size"]), ({"wired_limit": False}, 0)],
)
def test_a_command_wires_memory_unless_the_wired_limit_is_off(settings, limit, monkeypatch):
    wired, rows = [], [{"prompt": "1 + 1?", "answer": "2"}]
    monkeypatch.setattr(mx, "set_memory_limit", lambda limit: 0)
    with as_gpu(), pretend_mac(set_wired_limit=wired.append):
        pmetal.evaluate(model=checkpoint(), dataset=rows, max_completion_length=1, **settings)
    assert wired == [limit]


@pytest.mark.usefixtures("few_open_files")
def test_a_run_may_open_more_than_a_macs_256_files():
    with pretend_mac():
        device.prepare(1 << 30)
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024


def test_a_mac_that_is_set_to_its_cpu_is_not_on_the_gpu():
    with pretend_mac(default_device=lambda: mx.Device(mx.cpu)):
        assert not device.on_gpu() and device.name().endswith("(CPU)")


@pytest.mark.parametrize(("library", "warnings"), [(blas.REFERENCE, 1), ("OpenBLAS (system)", 0)])
def test_the_reference_blas_is_warned_of_once(monkeypatch, caplog, library, warnings):
    monkeypatch.setattr(blas, "load", lambda: library)
    device._warn_of_slow_blas.cache_clear()
    with mx.stream(mx.cpu):
        device.prepare(1 << 30)
        device.prepare(1 << 30)
    assert len(caplog.messages) == warnings


V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize(
    ("membership", "names", "limits", "free"),
    [
        ("0::/a/b", V2, {"a/b": "max", "a": 3000}, 2200),
        ("0::/hidden/by/the/container", V2, {"": 2000}, 1200),
        ("4:memory:/a\n3:cpu:/", V1, {"memory/a": 4000, "memory": 2**63}, 3200),
        ("0::/", V2, {"": "max"}, 9000),
    ],
)
def test_a_cpus_working_set_is_the_least_room_of_ram_and_cgroups(
    tmp_path, monkeypatch, membership, names, limits, free
):
    for group, limit in limits.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / names[0]).write_text(f"{limit}\n")
        (tmp_path / group / names[1]).write_text("1000\n")
        (tmp_path / group / "memory.stat").write_text(f"anon 800\n{names[2]} 200\n")
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(device, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(device.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    with mx.stream(mx.cpu):
        assert device.working_set_bytes() == free + mx.get_active_memory() + mx.get_cache_memory()


def test_the_peak_counts_an_array_that_is_gone():
    mx.reset_peak_memory()
    mx.eval(mx.arange(1 << 20))
    assert device.peak_bytes() >= 4 << 20
