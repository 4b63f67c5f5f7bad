"""The decode pass of a Mac: paged KV, the kernels and `mx.compile`, against the pass of a CPU."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from pmetal.engine import compiled, model_runner, paged_cache
from pmetal.engine.compiled import padded_rows
from pmetal.engine.sequence import Request
from pmetal.engine.speculative.ngram import NgramDrafter
from pmetal.ops import attention, dispatch
from pmetal.records import Prompt
from tests.emulator import as_gpu
from tests.engine.eager import Eager
from tests.engine.test_engine import STOPS, gap, requests
from tests.engine.test_speculation import model_drafter
from tests.naive import finish, tiny_engine, tiny_policy


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    monkeypatch.setattr(attention, "_BUSY_SIMDS", 1)  # the emulator runs them one after another


@pytest.fixture
def no_emulation(monkeypatch):
    """Runs the paged pass on the kernels' fallbacks, under `mx.compile` itself."""
    monkeypatch.setattr(paged_cache, "paged_attention", attention.fallback)
    monkeypatch.setattr(paged_cache, "_NARROWEST_TABLE", 4)
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    with as_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "choose", lambda kernel, _: kernel.fallback)
        patch.setattr(compiled, "mx", mx)
        yield


def addresses(engine):
    mx.eval(engine.runner.arrays)
    mx.synchronize()
    return [np.asarray(x).ctypes.data for cache in engine.runner.caches for x in cache.arrays]


@pytest.mark.parametrize(
    ("family", "bits"),
    [("qwen3", None), ("qwen2", 4), ("qwen3_moe", None), ("gemma3_text", None), ("qwen3_5", None)],
)
def test_it_samples_what_a_cpu_does(family, bits):
    policy, asked = tiny_policy(family, bits=bits), requests([3, 35, 9], 1, max_tokens=4)
    with mx.stream(mx.cpu):
        expected = finish(tiny_engine(policy), asked)
    with as_gpu() as launches:
        engine = tiny_engine(policy)
        seqs = finish(engine, asked)
    assert launches["attention"] and launches["lora"]
    assert bool(launches["expert_lora"]) == (family == "qwen3_moe")
    assert engine.runner.compiled.traces == 1
    assert [seq.ids for seq in seqs] == [seq.ids for seq in expected]
    assert gap(policy, seqs).max() < 1e-4


def test_kernels_are_checked_during_the_first_trace():
    policy = tiny_policy()
    with as_gpu(with_checks=True):
        engine = tiny_engine(policy)
        seqs = finish(engine, requests([3], 1, max_tokens=3))
    assert engine.runner.compiled.is_compiled and gap(policy, seqs).max() < 1e-4


@pytest.mark.parametrize(
    "drafter", [NgramDrafter, pytest.param(model_drafter, marks=pytest.mark.slow)]
)
def test_speculation_does_not_change_its_tokens(drafter):
    policy, asked = tiny_policy(), requests([3], 2, max_tokens=6)
    expected = finish(tiny_engine(policy), asked)
    with as_gpu():
        engine = tiny_engine(policy, speculation=Eager(drafter(), 2))
        seqs = finish(engine, asked) + finish(engine, asked)
    assert engine.counts.drafted and engine.runner.compiled.traces
    assert [seq.ids for seq in seqs] == [seq.ids for seq in expected] * 2


@pytest.mark.usefixtures("no_emulation")
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_traces_outlive_updates(mode):
    policy, asked = tiny_policy(lora=mode == "lora"), requests(size=3)
    engine = tiny_engine(policy, STOPS)
    if mode == "full":
        finish(engine, asked)  # stacks the weights while they are frozen
        policy.model.unfreeze()
        engine.runner.compiled.traces = 0
    for step in range(4):
        policy.set_weights({name: 1.1 * x for name, x in policy.weights.items()})
        engine.restart(step)
        assert gap(policy, finish(engine, asked)).max() < 1e-4
    assert 0 < engine.runner.compiled.traces <= len({padded_rows(n + 1) for n in range(9)})


@pytest.mark.usefixtures("no_emulation")
def test_running_sequences_go_on_under_new_weights():
    def sample(on_slots):
        policy = tiny_policy()
        with mock.patch.object(attention, "has_kernel", lambda *_: not on_slots):
            engine = tiny_engine(policy)
        seqs = [engine.submit(request) for request in requests(size=1)]
        for _ in range(5):
            engine.step()
        policy.set_weights({name: -x for name, x in policy.weights.items()})
        engine.restart(1)
        finish(engine, [])
        return np.concatenate([seq.logprobs for seq in seqs])

    np.testing.assert_allclose(sample(False), sample(True), atol=1e-4)


@pytest.mark.usefixtures("no_emulation")
def test_removing_an_adapter_drops_the_traces():
    policy, asked = tiny_policy(), requests([4], 2, max_tokens=3)
    engine = tiny_engine(policy)
    finish(engine, asked)
    policy.unload_adapter()
    assert gap(policy, finish(engine, asked)).max() < 1e-4


@pytest.mark.usefixtures("no_emulation")
def test_a_model_that_cannot_be_compiled_runs_eagerly_with_one_line(caplog):
    policy = tiny_policy()
    engine, norm = tiny_engine(policy), policy.model.model.norm
    policy.model.model.norm = lambda x: norm(x) if x.sum().item() else x
    with caplog.at_level(logging.INFO, "pmetal"):
        seqs = finish(engine, requests(size=1))
    assert gap(policy, seqs).max() < 1e-4
    assert ["without mx.compile" in message for message in caplog.messages] == [True]


@pytest.mark.usefixtures("no_emulation")
@pytest.mark.parametrize("kv_bits", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_joining_leaving_and_growing_never_copy_the_cache(kv_bits, monkeypatch):
    monkeypatch.setattr(paged_cache, "_TYPICAL_TOKENS", 8)
    policy = tiny_policy()
    engine = tiny_engine(policy, kv_bits=kv_bits, max_seqs=4)
    asked = requests([3, 40, 6], 3)
    seqs = [engine.submit(replace(r, max_tokens=20 + 9 * n)) for n, r in enumerate(asked)]
    seen = set()
    while engine.busy:
        engine.step()
        if now := set(addresses(engine)):
            assert seen <= now
            seen = now
    assert len(seen) > len(policy.network.blocks)  # the pool has gained segments
    assert gap(policy, seqs).max() < (0.1 if kv_bits else 1e-4)
    assert engine.runner.nbytes == 0


def test_a_pass_is_launched_only_after_the_last_has_read_the_cache(monkeypatch):
    """A CPU never runs a whole pass ahead, so only the order of the calls can be checked here."""
    engine, calls = tiny_engine(tiny_policy()), []
    spies = {
        "eval": lambda arrays, *_: calls.extend(("wait", id(x)) for x in arrays),
        "async_eval": lambda hidden, _: calls.append(("launch", id(hidden))),
    }
    engine.submit(requests([3], 1)[0])
    engine.step()
    monkeypatch.setattr(model_runner, "mx", SimpleNamespace(**vars(mx) | spies))
    engine.step()
    engine.step()
    assert [kind for kind, _ in calls] == ["launch", "wait", "launch"]
    assert calls[0][1] == calls[1][1]


@pytest.mark.usefixtures("no_emulation")
def test_the_pool_stays_within_what_the_sequences_can_need(monkeypatch):
    monkeypatch.setattr(paged_cache, "_TYPICAL_TOKENS", 8)
    monkeypatch.setattr(paged_cache, "MOST_SEGMENTS", 2)  # so that the segments are also joined
    policy = tiny_policy()
    engine, page_bytes = tiny_engine(policy), attention.PAGE * 2 * 2 * 2 * 32 * 4
    assert gap(policy, finish(engine, requests([20], 2, max_tokens=128))).max() < 1e-4
    assert engine.counts.kv_bytes <= (1 + 2 * 4 + 3) * page_bytes  # with 3 segments' first pages


@pytest.mark.usefixtures("no_emulation")
def test_a_later_turn_reuses_kv_from_several_segments(monkeypatch):
    monkeypatch.setattr(paged_cache, "_TYPICAL_TOKENS", 8)
    policy = tiny_policy()
    engine = tiny_engine(policy)
    (first,) = finish(engine, [replace(requests([20], 1, 40)[0], cache_prefix=True)])
    before = engine.counts.positions
    seqs = finish(engine, [Request(Prompt(first.turn.context + first.turn.ids + (7,), ""), 1, 1)])
    assert engine.counts.positions - before == 2 and gap(policy, seqs).max() < 1e-4


def test_few_row_counts_are_traced():
    assert all(rows <= padded_rows(rows) <= 1.5 * rows for rows in range(1, 600))
    assert len({padded_rows(rows) for rows in range(1, 33)}) == 10
