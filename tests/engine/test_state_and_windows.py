"""Decoding for layers that keep a state, a window of KV, or another layer's KV."""

import math
from dataclasses import replace

import numpy as np
import pytest

from pmetal.engine import sliding_window
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sequence import Request
from pmetal.engine.speculative.draft_model import ModelDrafter
from pmetal.engine.speculative.speculation import DraftToken
from pmetal.models.packed import PackedModel
from pmetal.ops.attention import PAGE
from pmetal.records import Prompt
from tests.emulator import as_gpu
from tests.engine.eager import Eager
from tests.engine.test_compiled import few_splits, no_emulation  # noqa: F401
from tests.engine.test_engine import STOPS, gap, requests
from tests.engine.test_speculation import Oracle
from tests.naive import finish, tiny_engine, tiny_policy
from tests.tiny import COMPARED_FAMILIES, VOCAB_SIZE

slow = pytest.mark.slow
QUICK = ("gemma4", "lfm2")
EVERY_FAMILY = [pytest.param(x, marks=() if x in QUICK else slow) for x in COMPARED_FAMILIES]


@pytest.fixture(params=["slots", pytest.param("pages", marks=slow)])
def either_cache(request):
    if request.param == "pages":
        request.getfixturevalue("no_emulation")
    else:
        request.getfixturevalue("on_cpu")


def short_policy(family, **options):
    """Within the tiny Phi-4-mini's original context."""
    return tiny_policy(family, longest=32, **options)


class SometimesRight(Oracle):
    """Each draft is right up to another length, and some sequences get none."""

    def propose(self, seqs, most):
        drafts = super().propose(seqs, most)
        for seq, draft in zip(seqs, drafts, strict=True):
            if (wrong := (seq.request.key + len(seq.ids)) % 5) < len(draft):
                draft[wrong] = DraftToken((draft[wrong].token + 1) % 256, 0)
            del draft[(seq.request.key + 2 * len(seq.ids)) % 7 :]
        return drafts


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_is_packed_and_decodes_as_it_does_with_no_cache(family):
    policy = short_policy(family)
    assert isinstance(policy.network, PackedModel)
    engine = tiny_engine(policy, STOPS, max_seqs=4, prefill_tokens=5)
    seqs = finish(engine, requests(size=2))
    assert gap(policy, seqs).max() < 1e-4
    assert engine.runner.nbytes == 0
    assert engine.runner.compiled is None or engine.runner.compiled.is_compiled


@slow
@pytest.mark.usefixtures("half_precision_experts")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma4", {"head_dim": 256, "global_head_dim": 512}),
        ("gemma2_window", {"head_dim": 256}),
        ("qwen3_5", {"head_dim": 256}),
        ("gpt_oss", {"head_dim": 64}),
        ("lfm2", {}),
    ],
)
@pytest.mark.parametrize(("dtype", "kv_bits"), [("float32", None), ("bfloat16", 8)])
def test_the_kernels_decode_them_at_their_real_head_sizes(family, config, dtype, kv_bits):
    policy = tiny_policy(family, dtype, **config)
    with as_gpu(with_checks=True) as launches:
        engine = tiny_engine(policy, kv_bits=kv_bits)
        seqs = finish(engine, requests([11], 2, max_tokens=4))
    assert launches["attention"] and engine.runner.compiled.is_compiled
    assert gap(policy, seqs).mean() < (0.1 if kv_bits else 1e-4)


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("lfm2", marks=slow)])
def test_a_rejected_draft_leaves_no_trace_in_a_recurrent_state(family):
    policy, asked = tiny_policy(family), requests(size=2, max_tokens=20)
    plain = finish(tiny_engine(policy, STOPS), asked)
    speculation = Eager(SometimesRight(plain), 3, pauses=True)
    engine = tiny_engine(policy, STOPS, speculation=speculation, max_seqs=4)
    seqs = finish(engine, asked)
    assert 0 < engine.counts.accepted < engine.counts.drafted
    assert [seq.ids for seq in seqs] == [seq.ids for seq in plain]
    assert gap(policy, seqs).max() < 1e-4


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma4", marks=slow)])
def test_a_draft_model_rolls_back_too(family, monkeypatch):
    """It has the policy's weights, so it guesses right unless a rejected token is in its state."""
    policy, asked = tiny_policy(family), requests([3, 9], 2, max_tokens=24)
    truth = {seq.request.key: seq.ids for seq in finish(tiny_engine(policy), asked)}
    drafter, guessed = ModelDrafter(ModelRunner(policy.network, None), VOCAB_SIZE, chunk=4), []
    propose = drafter.propose

    def spoil_some(seqs, most):
        most = [
            min(n, (seq.request.key + len(seq.ids)) % 4) for seq, n in zip(seqs, most, strict=True)
        ]
        drafts = propose(seqs, most)
        for seq, draft in zip(seqs, drafts, strict=True):
            right = truth[seq.request.key][len(seq.ids) :]
            guessed.extend(x.token == token for x, token in zip(draft, right, strict=False))
            if draft and len(seq.ids) % 2:
                draft[0] = DraftToken((draft[0].token + 1) % 256, 0)
        return drafts

    monkeypatch.setattr(drafter, "propose", spoil_some)
    engine = tiny_engine(policy, speculation=Eager(drafter, 3, pauses=True))
    assert [seq.ids for seq in finish(engine, asked)] == list(truth.values())
    assert len(guessed) > 20 and all(guessed)
    assert engine.counts.accepted < engine.counts.drafted


@slow
@pytest.mark.usefixtures("on_cpu")
def test_a_draft_model_that_catches_up_keeps_the_inputs_of_one_chunk():
    policy = tiny_policy("qwen3_5")
    seqs = finish(tiny_engine(policy), requests([3], 8, max_tokens=34))
    runner, kept = ModelRunner(policy.network, None), []
    decode = runner.decode

    def noting(*arguments):
        logits = decode(*arguments)
        rows = [runner._states._batch, *runner._states._waiting.values()]
        kept.append(sum(math.prod(x.shape[:2]) for own in rows for x in own.layers[0][1:]))
        return logits

    runner.decode = noting
    ModelDrafter(runner, VOCAB_SIZE, chunk=32).propose(seqs, [1] * 8)
    assert max(kept) == 32


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("drafts", [False, pytest.param(True, marks=slow)])
def test_a_sliding_layer_keeps_only_its_window(drafts):
    policy = tiny_policy("mistral", sliding_window=8)
    asked = requests([150], 2, max_tokens=230)
    plain = finish(tiny_engine(policy), asked) if drafts else None
    engine = tiny_engine(policy, speculation=Eager(SometimesRight(plain), 3) if drafts else None)
    seqs = finish(engine, asked)
    assert gap(policy, seqs).max() < 1e-4
    pages = 2 * math.ceil((8 + sliding_window.SLACK) / PAGE) + 2  # the prompt's, and a spare one
    assert engine.counts.kv_bytes <= pages * PAGE * 2 * 2 * 2 * 32 * 4


@pytest.mark.usefixtures("on_cpu")
def test_layers_that_share_kv_store_none():
    def kv_bytes(**config):
        engine = tiny_engine(tiny_policy("gemma4_text", **config))
        finish(engine, requests([5], 1, max_tokens=3))
        return engine.counts.kv_bytes

    assert kv_bytes(num_kv_shared_layers=0) == 2 * kv_bytes()


@pytest.mark.usefixtures("either_cache")
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", pytest.param("lfm2", marks=slow)])
@pytest.mark.parametrize("stops", [(), STOPS], ids=["length", "stop"])
@pytest.mark.parametrize("drafts", [False, pytest.param(True, marks=slow)])
def test_a_later_turn_goes_on_from_the_state_or_window(family, stops, drafts):
    policy = tiny_policy(family)
    asked = [replace(r, cache_prefix=True) for r in requests([20], 2, 80 if not stops else 30)]
    oracle = SometimesRight(finish(tiny_engine(policy), asked)) if drafts else None
    engine = tiny_engine(policy, stops, speculation=Eager(oracle, 3) if drafts else None)
    first, _ = finish(engine, asked)
    assert first.finish == ("stop" if stops else "length")

    def prefilled(ids):
        before = engine.counts.positions
        seqs = finish(engine, [Request(Prompt(ids, ""), 1, 1)])
        assert np.max(gap(policy, seqs)) < 1e-4
        return engine.counts.positions - before

    whole = first.turn.context + first.turn.ids
    assert prefilled((*whole, 7, 8)) <= 3
    assert prefilled((*whole[:15], 7, 8)) == 17  # what it would need has been dropped
