"""Stands in for parts of an mlx-lm or mlx-vlm model while its own forward pass runs.

This module holds our assumptions about those libraries' internals. `trial.py` finds out whether
they are true of a model.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma2
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from pmetal.models.layout import Recurrence
from pmetal.ops import cpu
from pmetal.ops.convolution import ShortConvolution
from pmetal.ops.gated_delta import GatedDelta
from pmetal.ops.scoring import Scoring
from pmetal.ops.swiglu import swiglu

# These get arrays of [tokens, ...], and return one.
Attention = Callable[[mx.array, mx.array, mx.array, Scoring], mx.array]
Recurring = Callable[[Recurrence, Sequence[mx.array]], mx.array]
Place = tuple[Any, Any]  # a dict, list or module, and a key in it

_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)


class NotPackableError(Exception):
    """Its message says what a model does that packed tokens cannot."""


@contextlib.contextmanager
def _replaced(replacements: Iterable[tuple[Place, Any]]) -> Iterator[None]:
    originals = []
    try:
        for (owner, key), value in replacements:
            originals.append((owner, key, owner[key]))
            owner[key] = value
        yield
    finally:
        for owner, key, original in reversed(originals):
            owner[key] = original


class StandIn:
    """Has a module's attributes, but calls `function`. An embedding does so only as a head."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module, self.as_linear = module, function
        self._call = module if isinstance(module, _EMBEDDINGS) else function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@dataclass(frozen=True)
class _Mask:
    window: int | None


@dataclass(frozen=True)
class PassThroughCache:
    """The cache that a block sees. It keeps nothing, because the pass's layout does the storing."""

    offset: mx.array  # each token's position
    window: int | None = None
    lengths = None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values

    def make_mask(self, _: int, **options: Any) -> _Mask | None:
        """A recurrent layer asks with no options. The window reaches attention as its mask."""
        return _Mask(options.get("window_size") or self.window) if options else None

    def __getitem__(self, _: int) -> None:
        return None

    def __setitem__(self, _: int, state: mx.array) -> None:
        return None

    def advance(self, _: int) -> None:
        return None


def _cache_windows(model: nn.Module) -> list[int | None]:
    """The window of each of the caches that the model makes for itself."""
    caches = make_prompt_cache(model)
    for cache in caches:
        if type(cache) not in (KVCache, RotatingKVCache, ArraysCache) or vars(cache).get("keep"):
            raise NotPackableError(f"it has a cache of its own kind, {type(cache).__name__}")
    return [getattr(cache, "max_size", None) for cache in caches]


class Gates:
    """Puts pmetal's SwiGLU in place of the one that the libraries' layers share."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._places = model, _users_of("activations", "swiglu", model)

    def replaced(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing on a GPU outside training, where the libraries' own is one launch."""
        places = self._places if self._model.training or cpu.in_use() else []
        return _replaced((place, swiglu) for place in places)


class Mixers:
    """The operations by which one block's tokens see each other."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._attentions = _users_of("base", "scaled_dot_product_attention", block)
        self._deltas = _users_of("gated_delta", "gated_delta_update", block)
        self._convolutions = _places(block, lambda x: type(x) is nn.Conv1d)
        self._capped = _places(block, lambda x: type(x) is gemma2.Attention)

    def replaced(
        self, attend: Attention, recur: Recurring
    ) -> contextlib.AbstractContextManager[None]:
        attention = functools.partial(self._attention, attend)

        def calling(places: list[Place], call: Any, first: Any) -> list[tuple[Place, Any]]:
            layers = [(at, at[0][at[1]]) for at in places]
            return [(at, StandIn(x, functools.partial(call, first, x))) for at, x in layers]

        return _replaced(
            [
                *((place, attention) for place in self._attentions),
                *((place, functools.partial(_gated_delta, recur)) for place in self._deltas),
                *calling(self._convolutions, _convolve, recur),
                *calling(self._capped, _gemma2_attention, attention),
            ]
        )

    def _attention(
        self,
        attend: Attention,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
        cap: float | None = None,
    ) -> mx.array:
        if not isinstance(mask, _Mask | None):
            raise NotPackableError("it makes an attention mask of its own")
        window = vars(self._block).get("window", mask and mask.window)  # see `corrections`
        return attend(queries, keys, values, Scoring(scale, window, cap, sinks))


class Hooks:
    """Runs a model's forward pass with its blocks and its output layer called through functions."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks: list[nn.Module] = list(model.layers)
        self.mixers = list(map(Mixers, self.blocks))
        self._model, self._windows = model, _cache_windows(model)
        lists = (x for module in model.modules() for x in module.values() if isinstance(x, list))
        found = {id(block): (owner, n) for owner in lists for n, block in enumerate(owner)}
        self._block_places = [found[id(block)] for block in self.blocks]

    def possible_heads(self) -> list[Place]:
        kinds = (nn.Linear, nn.QuantizedLinear, nn.QQLinear, *_EMBEDDINGS)
        inside = {id(module) for block in self.blocks for module in block.modules()}
        return _places(self._model, lambda x: isinstance(x, kinds) and id(x) not in inside)

    def caches(self, positions: mx.array) -> list[PassThroughCache]:
        return [PassThroughCache(positions, window) for window in self._windows]

    def applied(
        self, call_block: Callable[..., Any], heads: Iterable[tuple[Place, Callable[..., mx.array]]]
    ) -> contextlib.AbstractContextManager[None]:
        """`call_block` takes a block's number, and then the block's own arguments."""
        calls: list[tuple[Place, Callable[..., Any]]] = [
            (at, functools.partial(call_block, n)) for n, at in enumerate(self._block_places)
        ]
        return _replaced([(at, StandIn(at[0][at[1]], call)) for at, call in (*calls, *heads)])


def _places(root: nn.Module, fits: Callable[[nn.Module], bool]) -> list[Place]:
    return [
        (owner, name)
        for owner in root.modules()
        for name, child in owner.items()
        if isinstance(child, nn.Module) and fits(child)
    ]


def _users_of(origin: str, name: str, model: nn.Module) -> list[Place]:
    """The Python modules in which a model's layers look up one of the libraries' functions."""
    origins = (sys.modules.get(f"{library}.models.{origin}") for library in ("mlx_lm", "mlx_vlm"))
    shared = [getattr(module, name) for module in origins if hasattr(module, name)]
    names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    scopes = [vars(sys.modules[module]) for module in names if module in sys.modules]
    return [(scope, name) for scope in scopes if scope.get(name) in shared]


def _convolve(recur: Recurring, layer: nn.Conv1d, x: mx.array) -> mx.array:
    """The block has put zeros before each token, for the state that its cache lacks."""
    if layer.weight.shape[1:] != (x.shape[1], 1) or layer.padding:
        raise NotPackableError("it has a convolution that is not causal and by channel")
    return recur(ShortConvolution(layer.weight, layer.get("bias")), [x[:, -1]])[:, None]


def _gated_delta(recur: Recurring, *arrays: Any, **options: Any) -> tuple[mx.array, None]:
    q, k, v, a, b, log_rate, bias, *_ = arrays
    if a.ndim != 3 or options.get("lower_bound") is not None:
        raise NotPackableError("its delta rule has a decay of another form")
    log_decay = -mx.exp(log_rate.astype(mx.float32)) * nn.softplus(a.astype(mx.float32) + bias)
    beta = mx.sigmoid(b.astype(mx.float32))
    beta = 2 * beta if options.get("allow_neg_eigval") else beta
    return recur(GatedDelta(), [x.squeeze(1) for x in (q, k, v, log_decay, beta)])[:, None], None


def _gemma2_attention(
    attention: Callable[..., mx.array], layer: Any, x: mx.array, mask: Any, cache: Any
) -> mx.array:
    """mlx-lm's Gemma 2 computes its capped scores itself, so there is no function to replace."""
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (project(x).reshape(len(x), -1, 1, layer.head_dim) for project in projections)
    q, k = layer.rope(q, offset=cache.offset), layer.rope(k, offset=cache.offset)
    mixed = attention(q, k, v, cache, layer.scale, mask, cap=layer.attn_logit_softcapping)
    return layer.o_proj(mixed.reshape(len(x), 1, -1))
