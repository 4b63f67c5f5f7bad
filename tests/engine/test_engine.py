import io
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pmetal.engine.sequence import Request, SamplingParams
from pmetal.ops import dispatch
from pmetal.records import Prompt
from tests.emulator import as_gpu
from tests.naive import finish, naive_logprobs, random_ids, tiny_engine, tiny_policy
from tests.tiny import FAMILIES, PLAIN_FAMILY

STOPS = range(0, 288, 24)  # many stop tokens, so that sequences end at varied lengths


def requests(prompt_lengths=(3, 13, 6), size=3, max_tokens=14, **sampling):
    return [
        Request(
            Prompt(random_ids(length, 0), ""),
            100 * length + n,
            max_tokens,
            SamplingParams(**sampling),
        )
        for length in prompt_lengths
        for n in range(size)
    ]


def gap(policy, seqs, temperature=1.0):
    """Returns how far the sampled log-probs are from those of the model with no KV cache."""
    exact = [naive_logprobs(policy.model, seq.turn, temperature) for seq in seqs]
    return np.abs(np.concatenate(exact) - np.concatenate([seq.logprobs for seq in seqs]))


@pytest.mark.parametrize("family", [*FAMILIES, PLAIN_FAMILY])
def test_a_ragged_batch_equals_single_sequences_equals_no_cache(family):
    policy, asked = tiny_policy(family), requests(temperature=0.6)
    batch = finish(tiny_engine(policy, STOPS), asked)
    singles = [finish(tiny_engine(policy, STOPS), [request])[0] for request in asked]
    crowded = finish(tiny_engine(policy, STOPS, max_seqs=4, prefill_tokens=5), asked)
    assert [r.ids for r in batch] == [r.ids for r in singles] == [r.ids for r in crowded]
    assert {seq.finish for seq in batch} == {"stop", "length"}
    assert gap(policy, batch + crowded, 0.6).max() < 1e-4


@pytest.mark.usefixtures("half_precision_experts")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", None), ("bfloat16", 4), ("float32", 4)])
def test_low_precision_models_decode_as_they_do_with_no_cache(family, dtype, bits):
    policy = tiny_policy(family, dtype, bits)
    seqs = finish(tiny_engine(policy, STOPS), requests(size=2))
    assert gap(policy, seqs).mean() < (1e-4 if dtype == "float32" else 0.05)


def test_samples_differ_and_a_key_repeats():
    policy = tiny_policy()
    first, again = (finish(tiny_engine(policy), requests()) for _ in range(2))
    assert len({tuple(seq.ids) for seq in first}) == len(first)
    assert [seq.turn for seq in first] == [seq.turn for seq in again]


def test_a_prompt_is_prefilled_once_and_finished_sequences_leave_the_batch():
    engine = tiny_engine(tiny_policy(), STOPS)
    seqs = finish(engine, requests(size=8))
    # Decoding runs one token ahead, so a finished sequence wastes one token.
    assert engine.counts.positions <= 3 + 13 + 6 + sum(len(seq.ids) for seq in seqs)
    assert engine.counts.passes == 14
    assert engine.runner.nbytes == 0


def test_the_stop_token_is_kept_and_nothing_follows_it():
    for seq in finish(tiny_engine(tiny_policy(), STOPS), requests()):
        assert not set(seq.ids[:-1]) & set(STOPS)
        assert (seq.ids[-1] in STOPS) == (seq.finish == "stop")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_sequences_join_and_leave_while_it_runs_without_changing_the_others(family):
    policy, asked = tiny_policy(family), requests()
    expected = [seq.ids for seq in finish(tiny_engine(policy), asked)]
    engine, seqs = tiny_engine(policy), []
    for request in asked:
        seqs.append(engine.submit(request))
        engine.step()
        engine.step()
    engine.cancel(seqs[-2])
    finish(engine, [])
    assert seqs.pop(-2).finish == "cancelled"
    assert [seq.ids for seq in seqs] == expected[:-2] + expected[-1:]
    assert engine.runner.nbytes == 0


@pytest.mark.usefixtures("on_cpu")  # a GPU's cache is rounded up to pages
def test_the_byte_budget_bounds_the_cache():
    token_bytes = 2 * 2 * 2 * 32 * 4
    engine = tiny_engine(tiny_policy(), kv_bytes=80 * token_bytes, token_bytes={None: token_bytes})
    assert all(seq.finish for seq in finish(engine, requests(size=6)))
    assert 40 * token_bytes < engine.counts.kv_bytes <= 80 * token_bytes


@pytest.mark.usefixtures("on_cpu")
def test_a_sequence_that_takes_a_freed_slot_does_not_resize_the_cache():
    engine, shapes = tiny_engine(tiny_policy(), STOPS, max_seqs=4), set()
    for request in requests([5], size=16):
        engine.submit(request)
    while engine.scheduler.waiting:
        engine.step()
        shapes.add(engine.runner.arrays[-1].shape)
    assert len(shapes) == 2  # the prompt's alone, and then the completions'


@pytest.mark.usefixtures("on_cpu")  # a GPU's cache is rounded up to pages
def test_a_group_keeps_one_copy_of_its_prompt():
    def kv_bytes(size):
        engine = tiny_engine(tiny_policy())
        finish(engine, requests([200], size, max_tokens=10))
        return engine.counts.kv_bytes

    assert kv_bytes(16) / kv_bytes(1) == (200 + 16 * 10) / (200 + 10)


@pytest.mark.parametrize(
    ("bits", "share", "most_gap"), [(8, 0.57, 0.03), (4, 0.32, 0.3), (2, 0.2, 1.5)]
)
def test_quantised_kv_is_smaller_from_the_first_token(bits, share, most_gap):
    policy = tiny_policy(dtype="bfloat16", head_dim=64)
    plain, small = tiny_engine(policy), tiny_engine(policy, kv_bits=bits)
    finish(plain, requests())
    seqs = finish(small, requests())
    assert small.counts.kv_bytes <= share * plain.counts.kv_bytes
    assert 0 < gap(policy, seqs).mean() < most_gap


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.3}, {"top_k": 9, "top_p": 0.5}])
def test_top_k_and_top_p_bound_the_choice_and_not_the_logprob(sampling):
    policy = tiny_policy()
    seqs = finish(tiny_engine(policy), requests([4], size=200, max_tokens=1, **sampling))
    shares = np.array(mx.softmax(policy.model(mx.array([seqs[0].turn.context]))[0, -1]))
    best = np.argsort(-shares)[: sampling.get("top_k")]
    before = (np.cumsum(shares[best]) - shares[best]) / shares[best].sum()
    assert {seq.ids[0] for seq in seqs} == set(best[before < sampling.get("top_p", 1)].tolist())
    assert gap(policy, seqs[:5]).max() < 1e-4


@pytest.mark.parametrize("sampling", [{}, {"temperature": 2}, {"top_k": 2}, {"min_p": 1}])
def test_min_p_bounds_the_choice_of_its_own_request(sampling):
    policy, sampling = tiny_policy(), {"min_p": 0.7} | sampling
    asked = [*requests([4], 120, max_tokens=1, **sampling), *requests([4], 8, max_tokens=1)]
    tokens = [seq.ids[0] for seq in finish(tiny_engine(policy), asked)]
    logits = policy.model(mx.array([asked[0].prompt.ids]))[0, -1]
    shares = np.array(mx.softmax(logits / sampling.get("temperature", 1)))
    best = np.argsort(-shares)[: sampling.get("top_k")]
    kept = set(best[shares[best] >= sampling["min_p"] * shares.max()].tolist())
    assert set(tokens[:120]) == kept and not set(tokens[120:]) <= kept


def test_temperature_zero_is_greedy_beside_sequences_that_sample():
    policy = tiny_policy()
    greedy, *_ = finish(tiny_engine(policy), requests([5], 1, temperature=0) + requests([5], 2))
    logits = policy.model(mx.array([greedy.turn.context + greedy.turn.ids]))[0, 4:-1]
    assert greedy.ids == logits.argmax(-1).tolist()


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_later_turn_prefills_only_what_is_new(family):
    policy = tiny_policy(family)
    engine = tiny_engine(policy)
    (first,) = finish(engine, [replace(requests([20], 1)[0], cache_prefix=True)])
    follow_up = Request(Prompt(first.turn.context + first.turn.ids + (7, 8), ""), 1, 1)
    before = engine.counts.positions
    seqs = finish(engine, [follow_up])
    assert engine.counts.positions - before == 3
    assert gap(policy, seqs).max() < 1e-4

    engine.restart()
    finish(engine, [follow_up])
    assert engine.counts.positions == 20 + 14 + 2


@pytest.mark.parametrize("length", [270, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("on_cpu")  # a GPU's cache is rounded up to pages
def test_a_long_rollout_keeps_no_larger_graph_than_a_short_one(length):
    engine = tiny_engine(tiny_policy("qwen3_5", lora=False))  # with both KV and recurrent state
    seq = engine.submit(requests([5], 1, max_tokens=length + 5)[0])

    def carried(tokens):
        while len(seq.ids) < tokens:
            engine.step()
        mx.synchronize()
        graph = io.StringIO()
        mx.export_to_dot(graph, *engine.runner.arrays)
        return len(engine.runner.arrays), graph.getvalue().count("->")

    early = carried(100)
    assert carried(length) == early


def test_the_model_must_be_in_eval_mode():
    policy = tiny_policy("qwen3_5")
    with policy.training(), pytest.raises(AssertionError):
        finish(tiny_engine(policy), requests())


@pytest.mark.parametrize("kv_bits", [None, 4])
def test_the_metal_kernels_sample_the_same_tokens_as_the_fallbacks(kv_bits):
    policy, asked = tiny_policy("gemma3_text"), requests([3, 9], 2, max_tokens=4, top_k=50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "choose", lambda kernel, variant: kernel.fallback)
        expected = finish(tiny_engine(policy, kv_bits=kv_bits), asked)
    with as_gpu() as launches:
        seqs = finish(tiny_engine(policy, kv_bits=kv_bits), asked)
    assert launches["sample"] and launches["attention"]
    assert [seq.ids for seq in seqs] == [seq.ids for seq in expected]
