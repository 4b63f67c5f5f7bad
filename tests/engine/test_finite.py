import contextlib

import mlx.core as mx
import numpy as np
import pytest

from pmetal.engine.finite import NotFinite
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.speculative.draft_model import ModelDrafter
from tests.emulator import as_gpu
from tests.engine.eager import Eager
from tests.engine.test_engine import requests
from tests.naive import finish, tiny_engine, tiny_policy
from tests.tiny import PLAIN_FAMILY, VOCAB_SIZE

BOTH_PATHS = pytest.mark.parametrize(
    "path", [contextlib.nullcontext, as_gpu], ids=["default", "kernel"]
)


def message_of(policy, **engine):
    with pytest.raises(NotFinite) as raised:
        finish(tiny_engine(policy, **engine), requests([4], 1))
    return str(raised.value)


def overflow(policy):
    mlp = policy.network.blocks[0].mlp
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer = layer.get("linear", layer)
        layer.weight = layer.weight * 200
    return policy


@BOTH_PATHS
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
def test_one_bad_logit_in_mid_decoding_stops_any_kind_of_sampling(path, bad, sampling):
    engine = tiny_engine(tiny_policy(lora=False))
    decode = engine.runner.decode
    engine.runner.decode = lambda *a: mx.where(mx.arange(VOCAB_SIZE) == 77, bad, decode(*a))
    seq = engine.submit(requests([4], 1, **sampling)[0])
    with path(), pytest.raises(NotFinite):
        finish(engine, [])
    assert len(seq.ids) == 1


@BOTH_PATHS
@pytest.mark.parametrize("sampling", [{"temperature": 1e-300}, {"top_p": 1e-300}])
def test_a_setting_too_small_for_float32_is_greedy(path, sampling):
    asked = [*requests([4], 1, 2, **sampling), *requests([4], 1, 2, temperature=0)]
    with path():
        ours, greedy = finish(tiny_engine(tiny_policy()), asked)
    assert ours.ids == greedy.ids


@BOTH_PATHS
def test_a_temperature_too_large_for_float32_is_uniform(path):
    with path():
        (seq,) = finish(tiny_engine(tiny_policy()), requests([4], 1, 1, temperature=1e300))
    assert seq.logprobs == pytest.approx([-np.log(VOCAB_SIZE)])


def test_float16_overflow_under_an_untrained_adapter_asks_only_for_bfloat16():
    policy = tiny_policy(dtype="float16", lora=False)
    policy.add_lora(4, 8, None, 0)
    message = message_of(overflow(policy))
    assert "--dtype bfloat16" in message and "--learning-rate" not in message
    finish(tiny_engine(overflow(tiny_policy(dtype="bfloat16"))), requests([4], 1))


def test_a_diverged_adapter_asks_only_for_a_lower_learning_rate():
    policy = tiny_policy()
    policy.set_weights({name: 1e30 * weight for name, weight in policy.weights.items()})
    message = message_of(policy)
    assert "--learning-rate" in message and "--dtype" not in message


@pytest.mark.parametrize("family", ["qwen3", PLAIN_FAMILY])
def test_a_damaged_weight_is_named(family):
    policy = tiny_policy(family)
    policy.model.model.norm.weight[3] = np.nan
    message = message_of(policy)
    assert "model.norm.weight" in message and "--learning-rate" not in message


def test_an_overflowing_draft_model_is_named():
    draft = overflow(tiny_policy(dtype="float16", lora=False))
    drafter = ModelDrafter(ModelRunner(draft.network, None), VOCAB_SIZE, chunk=4)
    assert "--draft-model" in message_of(tiny_policy(), speculation=Eager(drafter, 3))
