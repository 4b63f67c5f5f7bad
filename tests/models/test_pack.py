import io

import mlx.core as mx
import pytest

from pmetal.models.pack import Pack
from pmetal.ops import causal
from tests.emulator import REAL_GPU, as_gpu
from tests.naive import group_of, random_ids, tiny_policy

PROMPT, LENGTHS = 200, (1024, 700, 300, 40, 30)


def gradient_graph(policy):
    group = group_of(random_ids(PROMPT, 0), *(random_ids(n + 1, 1) for n in LENGTHS))
    pack = Pack([(group, [completion.turns[0] for completion in group.completions])])

    def loss(weights):
        policy.set_weights(weights)
        return policy.logprobs(pack, 1.0, differentiable=True)[0].sum()

    graph = io.StringIO()
    with policy.training():
        mx.export_to_dot(graph, *mx.grad(loss)(policy.weights).values())
    return graph.getvalue()


@pytest.mark.skipif(not REAL_GPU, reason="MLX has a fused backward pass only on a GPU")
def test_long_spans_reach_mlxs_fused_attention_backward():
    graph = gradient_graph(tiny_policy(dtype="bfloat16", num_hidden_layers=1, head_dim=128))
    fusable = [n for n in LENGTHS[:3] if causal.has_fused_backward(n, PROMPT + n, 128, 2)]
    assert graph.count("ScaledDotProductAttentionVJP") >= len(fusable) > 0


def test_a_long_span_is_one_unpadded_causal_call_whose_gradient_is_in_the_graph(monkeypatch):
    """A CPU has no fused primitive, so a stand-in's gradient is marked by an ArcTan."""
    policy, calls = tiny_policy(dtype="bfloat16", num_hidden_layers=1), []

    @mx.custom_function
    def fused(q, k, v):
        return q

    fused.vjp(lambda qkv, cotangent, _: [mx.arctan(cotangent), *qkv[1:]])

    def attention(q, k, v, scale, mask):
        calls.append((len(q), q.shape[2], k.shape[2], mask))
        return fused(q, k, v)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: True)
    monkeypatch.setattr("pmetal.ops.dispatch.choose", lambda kernel, variant: kernel.fallback)
    with as_gpu():
        graph = gradient_graph(policy)
    alone = [(1, n, PROMPT + n, "causal") for n in LENGTHS[:3]]
    assert calls == [(1, PROMPT, PROMPT, "causal"), *alone, (2, 40, PROMPT + 40, "causal")]
    assert graph.count("ArcTan") == len(calls) and "Softmax" not in graph
