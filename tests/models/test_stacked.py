import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from tests.engine.test_engine import gap, requests
from tests.naive import finish, tiny_engine, tiny_policy


@pytest.mark.parametrize(("family", "bits"), [("qwen3", None), ("qwen2", 4)])
def test_stacking_keeps_each_weights_name_and_value_and_takes_no_memory(family, bits):
    policy = tiny_policy(family, bits=bits)
    before = {name: np.array(x) for name, x in tree_flatten(policy.model.parameters())}
    mx.synchronize()
    memory = mx.get_active_memory()
    policy.network.projections.refresh()
    mx.synchronize()
    assert mx.get_active_memory() <= memory + 1000
    after = dict(tree_flatten(policy.model.parameters()))
    assert list(after) == list(before)
    assert all(np.array_equal(after[name], x) for name, x in before.items())

    q, k = (np.asarray(after[f"model.layers.0.self_attn.{n}_proj.linear.weight"]) for n in "qk")
    assert k.ctypes.data == q.ctypes.data + q.nbytes


def test_a_stack_may_have_layers_with_no_adapter():
    policy = tiny_policy(lora=False)
    policy.add_lora(4, 8, "q_proj v_proj up_proj", 0)
    policy.set_weights({name: x + 0.02 for name, x in policy.weights.items()})
    policy.network.projections.refresh()
    assert gap(policy, finish(tiny_engine(policy), requests(size=1))).max() < 1e-4


def test_layers_that_are_quantised_differently_are_left_apart():
    policy = tiny_policy(lora=False)
    attention = policy.network.blocks[0].self_attn
    attention.q_proj = attention.q_proj.to_quantized(64, 4)
    attention.k_proj = attention.k_proj.to_quantized(32, 8)
    policy.network.projections.refresh()
    assert gap(policy, finish(tiny_engine(policy), requests(size=1))).max() < 1e-4
