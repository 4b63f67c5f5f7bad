"""Computes the projections that share an input, such as q, k and v, as one product when decoding.

Their frozen weights move into one buffer, and each layer keeps a view of its own rows. So there is
no second copy, and training, adapters and exports see the layers as they were.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn

from pmetal.models.internals import StandIn
from pmetal.models.lora import LoRA
from pmetal.ops.lora import LoRATerm, add_lora

_GROUPS = (  # the LoRA kernel takes up to three projections
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_LINEAR = (nn.Linear, nn.QuantizedLinear)


class StackedProjections:
    """The stacks of a model's blocks."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks = blocks
        self._stacks: list[_Stack] = []
        self._is_built = False

    def refresh(self) -> None:
        """Builds the stacks, or builds them again if a layer's weights are no longer its views."""
        if self._is_built and all(stack.is_current() for stack in self._stacks):
            return
        self._stacks, self._is_built = [], True
        for owner in (module for block in self._blocks for module in block.modules()):
            if isinstance(owner, LoRA):
                continue
            alone = [name for name, layer in owner.items() if type(_base(layer)) in _LINEAR]
            for group in _GROUPS:
                names = tuple(name for name in group if name in alone)
                if names and _can_stack([_base(owner[name]) for name in names]):
                    self._stacks.append(_Stack(owner, names))
                    alone = [name for name in alone if name not in names]
            self._stacks += [_Stack(owner, (name,)) for name in alone]
        mx.clear_cache()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes the blocks call the stacks in place of their own layers."""
        with contextlib.ExitStack() as undo:
            for stack in self._stacks:
                layers = [stack.owner[name] for name in stack.names]
                shared = _SharedCall(stack, layers)
                for n, name in enumerate(stack.names):
                    undo.callback(stack.owner.__setitem__, name, layers[n])
                    stack.owner[name] = StandIn(layers[n], functools.partial(shared.output, n))
            yield


class _Stack:
    """Some of one module's projections, with a linear layer that computes all their outputs."""

    def __init__(self, owner: nn.Module, names: tuple[str, ...]) -> None:
        self.owner, self.names = owner, names
        bases = [_base(owner[name]) for name in names]
        self.edges = [0, *itertools.accumulate(len(base.weight) for base in bases)]
        self.linear = bases[0]
        self._views: list[tuple[nn.Module, str, mx.array]] = []
        if len(bases) > 1:
            self.linear = copy.copy(bases[0])
            for key in bases[0].parameters():
                whole = self.linear[key] = mx.concatenate([base[key] for base in bases])
                mx.eval(whole)
                for base, (start, end) in zip(bases, itertools.pairwise(self.edges), strict=True):
                    base[key] = whole[start:end]
                    self._views.append((base, key, base[key]))
            mx.eval([view for *_, view in self._views])  # frees the old buffers, a stack at a time

    def is_current(self) -> bool:
        return all(base[key] is view for base, key, view in self._views) and not (
            self._views and self._views[0][0].trainable_parameters()
        )


class _SharedCall:
    """Computes all of a stack's outputs when the block asks for the first."""

    def __init__(self, stack: _Stack, layers: list[nn.Module]) -> None:
        self._stack, self._layers = stack, layers
        self._input: mx.array | None = None
        self._outputs: list[mx.array] = []

    def output(self, n: int, x: mx.array) -> mx.array:
        if x is not self._input:
            self._input, self._outputs = x, self._compute(x)
        return self._outputs[n]

    def _compute(self, x: mx.array) -> list[mx.array]:
        base, edges = self._stack.linear(x.flatten(0, -2)), self._stack.edges
        adapters = {
            n: layer
            for n, layer in enumerate(self._layers)
            if isinstance(layer, LoRA) and layer.lora_state.enabled
        }
        adapted = {}
        if adapters:
            terms = [LoRATerm(edges[n], each.lora_a, each.lora_b) for n, each in adapters.items()]
            scale = next(iter(adapters.values())).scale
            adapted = dict(zip(adapters, add_lora(x, base, terms, scale), strict=True))
        return [
            adapted[n] if n in adapted else base[:, start:end].reshape(*x.shape[:-1], -1)
            for n, (start, end) in enumerate(itertools.pairwise(edges))
        ]


def _base(layer: nn.Module) -> nn.Module:
    return layer.linear if isinstance(layer, LoRA) else layer


def _can_stack(layers: list[nn.Module]) -> bool:
    """Weights that are trained get a new buffer at each update, so only frozen ones are stacked."""

    def kind(layer: nn.Module) -> object:
        quantisation = [getattr(layer, name, None) for name in ("bits", "group_size", "mode")]
        shapes = {key: (x.shape[1:], x.dtype) for key, x in layer.parameters().items()}
        return type(layer), quantisation, shapes

    return all(
        type(layer) in _LINEAR
        and not layer.trainable_parameters()
        and all(x.shape[:1] == layer.weight.shape[:1] for x in layer.parameters().values())
        and kind(layer) == kind(layers[0])
        for layer in layers
    )
