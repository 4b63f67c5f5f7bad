"""Compiles the decode pass, so that the host does not build its graph again for every token.

The trainable weights, the KV pool, the page table and the recurrent states are inputs. So a trace
outlives an update, and serves any sequences whose number rounds up to its rows.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from pmetal.engine.paged_cache import PagedCache, PagedPass
from pmetal.engine.sequence import DecodeInput
from pmetal.engine.state_cache import StatePass
from pmetal.models.layout import by_layer
from pmetal.models.packed import PackedModel, PassInputs

logger = logging.getLogger(__name__)

# Up to 12 rows of quantised weights, and 15 of float ones, MLX uses its cheaper vector kernels.
_SMALL_BATCHES = (1, 2, 4, 6, 8, 12, 15, 16, 24, 32)
_KEPT_LAYOUTS = 4  # shapes of the pool and the table whose traces are kept


def padded_rows(rows: int) -> int:
    unit = 16 if rows <= 128 else 64
    return next((size for size in _SMALL_BATCHES if size >= rows), -(-rows // unit) * unit)


class CompiledPass:
    """Runs `PackedModel.decode` over paged caches, compiled if the model allows it."""

    def __init__(self, network: PackedModel, caches: list[PagedCache]) -> None:
        self._network, self._caches = network, caches
        self.is_compiled = True
        self.traces = 0
        self._trainable: list[tuple[nn.Module, str]] = []
        self._constants: list[object] = []
        self._compiled: Any = functools.lru_cache(_KEPT_LAYOUTS)(self._compile)

    def refresh(self) -> None:
        """Drops the traces if anything but the trainable weights' values has changed."""
        model = self._network.model
        modules, weights = dict(model.named_modules()), dict(tree_flatten(model.parameters()))
        trainable = dict(tree_flatten(model.trainable_parameters()))
        constants = [*modules.values(), *(x for n, x in weights.items() if n not in trainable)]
        if list(map(id, constants)) != list(map(id, self._constants)):
            places = (path.rpartition(".") for path in trainable)
            self._trainable = [(modules[owner], name) for owner, _, name in places]
            self._constants = constants
            self._compiled.cache_clear()

    def __call__(self, given: PassInputs, inputs: list[DecodeInput], states: StatePass) -> mx.array:
        """Returns the hidden states. The caches' pools and `states` get their new arrays."""
        paged = [cache.begin_pass(inputs, len(given.positions)) for cache in self._caches]
        if self.is_compiled:
            layout = tuple(part.shape for part in paged), self._network.lora_state.enabled
            function = self._compiled(type(given), layout)
            try:
                arrays = self._weights(), vars(given), list(map(tuple, paged)), tuple(states)
                hidden, pools, states.layers[:] = function(*arrays)
            except ValueError as error:  # as when a block reads an array's value
                self.is_compiled = False
                logger.info("Decoding without mx.compile, which refuses this model: %s", error)
            else:
                for cache, own in zip(self._caches, pools, strict=True):
                    cache.pools = own
                return hidden
        return self._decode(given, paged, states)

    def _compile(self, kind: type[PassInputs], _layout: object) -> Callable[..., Any]:
        def trace(weights: list[mx.array], fields: dict[str, Any], kv: Any, recurrent: Any) -> Any:
            self.traces += 1
            own, paged, states = self._weights(), [PagedPass(*x) for x in kv], StatePass(*recurrent)
            self._set_weights(weights)
            try:
                hidden = self._decode(kind(**fields), paged, states)
                return hidden, [part.pools for part in paged], states.layers
            finally:
                self._set_weights(own)

        return mx.compile(trace)

    def _decode(self, given: PassInputs, paged: list[PagedPass], states: StatePass) -> mx.array:
        pairs = zip(self._caches, paged, strict=True)
        attend = by_layer((one.layers, functools.partial(one.attend, part)) for one, part in pairs)
        return self._network.decode(given, attend, states.recur)

    def _weights(self) -> list[mx.array]:
        return [module[name] for module, name in self._trainable]

    def _set_weights(self, weights: list[mx.array]) -> None:
        for (module, name), weight in zip(self._trainable, weights, strict=True):
            module[name] = weight
