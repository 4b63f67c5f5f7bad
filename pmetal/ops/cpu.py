"""Runs NumPy on MLX's own buffers, for the operations that MLX does not vectorise on a CPU.

NumPy needs its inputs evaluated. That is impossible under `mx.compile` or `mx.export_function`,
and under `mx.grad` MLX would keep every array evaluated on the way: several times the memory. So a
traced call takes the fallback, unless it is inside this module's `value_and_grad`.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from pmetal.ops import device
from pmetal.ops.row_blocks import by_row_blocks

_queue: ContextVar[deque[Callable[[], None]] | None] = ContextVar("queue", default=None)


def in_use() -> bool:
    return not device.on_gpu()


def takes(*arguments: Any) -> bool:
    """Says whether NumPy can be given the arrays among these arguments."""
    if not in_use() or _queue.get() is not None:
        return in_use()
    try:  # MLX has no other way to tell that an array is being traced
        mx.async_eval([mx.stop_gradient(x) for x in arguments if isinstance(x, mx.array)])
    except ValueError:
        return False
    return True


def call(
    function: Callable[..., None], inputs: Sequence[mx.array], shapes: Sequence[tuple[int, ...]]
) -> list[mx.array]:
    """Returns float32 arrays of these shapes, which `function(*inputs, *outputs)` fills.

    It gets some rows of each at a time, as NumPy matrices, with float inputs in float32. MLX does
    not see that the outputs depend on the inputs, so a gradient needs an `mx.custom_function`.
    """
    inputs = [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in inputs]
    outputs = [mx.full(shape, mx.nan, mx.float32) for shape in shapes]  # too early a read shows
    arrays = [*inputs, *outputs]

    def run() -> None:
        mx.eval(arrays)
        by_row_blocks(function, list(map(np.asarray, arrays)))

    if (queue := _queue.get()) is None:
        run()
    else:
        queue.append(run)
    return outputs


def value_and_grad(
    function: Callable[[dict[str, mx.array]], Any], weights: dict[str, mx.array]
) -> tuple[Any, dict[str, mx.array]]:
    """Returns `mx.value_and_grad(function)(weights)`. `function` may evaluate nothing.

    On a CPU, each `call` is queued during the trace, and run after it. The evaluation of each
    gradient is queued too, or the gradients would keep every layer's activations until the end.
    """
    if not in_use():
        return mx.value_and_grad(function)(weights)
    queue: deque[Callable[[], None]] = deque()

    identity: Any = mx.custom_function(lambda weight: weight)
    identity.vjp(lambda _weight, gradient, _output: in_turn(gradient))
    with queued(queue):
        results = mx.value_and_grad(lambda w: function(tree_map(identity, w)))(weights)
    while queue:
        queue.popleft()()
    return results


def in_turn(gradient: mx.array) -> mx.array:
    """Inside `value_and_grad`, has `gradient` evaluated before the calls that are queued later."""
    if (queue := _queue.get()) is not None:
        queue.append(lambda: mx.eval(gradient))
    return gradient


@contextlib.contextmanager
def queued(queue: deque[Callable[[], None]] | None) -> Iterator[None]:
    """With None, code inside `value_and_grad` may evaluate, and its calls take the fallback."""
    token = _queue.set(queue)
    try:
        yield
    finally:
        _queue.reset(token)
