"""Holds the launches of the real code, at full size, at what it has reached."""

import pytest

from benchmarks.metal import families, ours, peers, step
from benchmarks.metal.tracer import traced
from benchmarks.metal.workload import MAC, QWEN3_06B, QWEN3_4B_4BIT, Workload


@pytest.mark.parametrize(
    ("shape", "plain", "quantised_kv"), [(QWEN3_06B, 648, 648), (QWEN3_4B_4BIT, 887, 887)]
)
def test_launches_of_a_decode_pass(shape, plain, quantised_kv):
    def count(tracer):
        policy = shape.policy()
        engines = [ours.decoding(policy, MAC, 32, 300, bits) for bits in (None, 8)]
        return [step.launches(tracer.record(engine.step)) for engine in engines]

    for launches, most in zip(traced(count), (plain, quantised_kv), strict=True):
        assert 0.9 * most < launches <= most  # after a gain, lower the limit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Gemma-4-E2B", "Phi-4-mini", "LFM2-1.2B"])
def test_other_families_take_at_most_half_as_many_launches_again(name):
    shape = families.SHAPES[name]
    assert step.launches(families.decode_ops(shape)) / shape.layers <= 1.5 * 648 / 28


@pytest.mark.slow
def test_a_recurrent_blocks_launches_do_not_grow_with_its_span():
    assert 0 < families.recurrent_launches(768) <= families.recurrent_launches(256)


def test_launches_of_the_optimiser():
    _, optimiser = step.update(QWEN3_06B, Workload(1, 2, prompt_tokens=4, median_tokens=4))
    assert 0 < step.launches(optimiser) <= 31


def test_the_peers_pass_has_not_changed():
    def count(tracer):
        return tracer.record(peers.decoding(QWEN3_06B.mlx_lm_model(), QWEN3_06B, 32, 300))

    assert step.launches(traced(count)) == 2041


@pytest.mark.parametrize("shape", step.PUBLISHED)
def test_the_model_is_near_the_published_speed(shape):
    assert step.single_stream_speed(shape) == pytest.approx(step.PUBLISHED[shape], rel=0.15)
