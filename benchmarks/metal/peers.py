"""The peers' passes: mlx-lm's model and caches, as its batch generator and mlx-lm-lora use them.

mlx-lm-lora is not imported. Its loss is restated here as version 5.10.2 computes it.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.utils import tree_map
from mlx_lm.models.cache import BatchKVCache, KVCache

from benchmarks.metal.chips import Op
from benchmarks.metal.tracer import Tracer
from benchmarks.metal.workload import Shape, Workload

CACHE_STEP = 256  # mlx-lm's KV cache grows by this many positions


def decoding(model: nn.Module, shape: Shape, rows: int, length: int) -> Callable[[], object]:
    """Returns a function that queues one decode pass of a batch, as `BatchGenerator` does."""
    caches = [BatchKVCache([0] * rows) for _ in model.layers]
    for cache in caches:
        cache.keys, cache.values = _kv(shape, rows, length)
        cache._idx = length
    ids = mx.array([0] * rows)
    mx.eval([(c.keys, c.values, c.offset, c.left_padding) for c in caches])

    def step() -> object:
        logprobs = _logprobs(model, ids, caches)
        results = mx.random.categorical(logprobs), list(logprobs)
        mx.async_eval(results)
        return results

    return step


def single_stream_ops(tracer: Tracer, model: nn.Module, shape: Shape, length: int) -> list[Op]:
    """One greedy pass of `mlx_lm.benchmark`, whose speeds are published."""
    caches = [KVCache() for _ in model.layers]
    for cache in caches:
        (cache.keys, cache.values), cache.offset = _kv(shape, 1, length), length
    mx.eval([(cache.keys, cache.values) for cache in caches])
    return tracer.record(lambda: _logprobs(model, mx.array([0]), caches).argmax(-1))


def prefill_ops(tracer: Tracer, model: nn.Module, work: Workload, rows: int) -> list[Op]:
    """Every row prefills its own copy of its prompt. The logits are never evaluated."""
    caches = [KVCache() for _ in model.layers]

    def prefill() -> object:
        model(mx.array([work.prompt(0).ids[:-1]] * rows), cache=caches)
        return [(cache.keys, cache.values) for cache in caches]

    return tracer.record(prefill)


def gradient(model: nn.Module, work: Workload, lengths: Sequence[int]) -> object:
    """One pass of mlx-lm-lora: rows padded on the right, and all their logits in float32."""
    width = work.prompt_tokens + max(lengths)
    if (padding := -width % 64) <= max(16, width // 8):
        width += padding
    ids, mask = mx.zeros((len(lengths), width), mx.int32), mx.ones((len(lengths), width), mx.bool_)
    mx.eval(ids, mask)
    start = work.prompt_tokens

    def loss() -> mx.array:
        logits = model(ids[:, :-1])[:, start - 1 :]
        logits = mx.where(mask[:, start:, None], logits, 0).astype(mx.float32)
        logits -= mx.stop_gradient(logits.max(-1, keepdims=True))
        chosen = mx.take_along_axis(logits, ids[:, start:, None], -1).squeeze(-1)
        return (chosen - mx.log(mx.exp(logits).sum(-1))).sum()

    weights = model.trainable_parameters()
    results = nn.value_and_grad(model, loss)()
    model.update(weights)
    return results


def update_ops(tracer: Tracer, model: nn.Module, work: Workload) -> tuple[list[Op], list[Op]]:
    """Returns the work of mlx-lm-lora's gradient, and that of its optimiser.

    Its batch size is the prompts of a step, and also the rows of a pass.
    """
    ops = []
    for first in range(0, work.completions, work.prompts):
        lengths = work.lengths[first : first + work.prompts]
        ops += tracer.record(lambda x=lengths: gradient(model, work, x), training=True)
    adam = mlx.optimizers.Adam(1e-5)
    adam.init(model.trainable_parameters())
    gradients = tree_map(mx.zeros_like, model.trainable_parameters())
    mx.eval(adam.state, gradients)
    weights = model.trainable_parameters()
    return ops, tracer.record(lambda: (adam.apply_gradients(gradients, weights), adam.state))


def _logprobs(model: nn.Module, ids: mx.array, caches: list[object]) -> mx.array:
    logits = model(ids[:, None], cache=caches)[:, -1]
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _kv(shape: Shape, rows: int, length: int) -> list[mx.array]:
    capacity = (length // CACHE_STEP + 1) * CACHE_STEP
    return [mx.zeros((rows, shape.kv_heads, capacity, shape.head_size), mx.bfloat16) for _ in "kv"]
