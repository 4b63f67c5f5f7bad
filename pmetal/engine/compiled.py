"""Compiles the decode pass, so that the host does not build its graph again for every token.

The trainable weights, the KV pool and the page table are inputs. So a trace outlives an update, and
serves any sequences whose number rounds up to its rows.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from pmetal.engine.paged_cache import PagedCache, PagedPass, Pools
from pmetal.models.packed import Embedded, PackedModel, Recur

logger = logging.getLogger(__name__)

# Up to 12 rows of quantised weights, and 15 of float ones, MLX uses its cheaper vector kernels.
_SMALL_BATCHES = (1, 2, 4, 6, 8, 12, 15, 16, 24, 32)
_KEPT_LAYOUTS = 4  # shapes of the pool and the table whose traces are kept


def padded_rows(rows: int) -> int:
    unit = 16 if rows <= 128 else 64
    return next((size for size in _SMALL_BATCHES if size >= rows), -(-rows // unit) * unit)


class CompiledPass:
    """Runs `PackedModel.decode` over a paged cache, compiled if the model allows it."""

    def __init__(self, network: PackedModel, cache: PagedCache, recur: Recur) -> None:
        self._network, self._cache, self._recur = network, cache, recur
        self.is_compiled = not any(network.recurrent)  # their states are not among the inputs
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

    def __call__(self, embedded: Embedded, paged: PagedPass) -> mx.array:
        if self.is_compiled:
            segments = tuple(len(x) for x in next(iter(paged.pools.values())))
            layout = segments, paged.table.shape[1], self._network.lora_state.enabled
            function = self._compiled(type(embedded), layout)
            try:
                hidden, self._cache.pools = function(self._weights(), vars(embedded), *paged)
                return hidden
            except ValueError as error:  # as when a block reads an array's value
                self.is_compiled = False
                logger.info("Decoding without mx.compile, which refuses this model: %s", error)
        return self._decode(embedded, paged)

    def _compile(self, kind: type[Embedded], _layout: object) -> Callable[..., Any]:
        def trace(
            weights: list[mx.array], fields: dict[str, Any], *arrays: Any
        ) -> tuple[mx.array, Pools]:
            self.traces += 1
            own, paged = self._weights(), PagedPass(*arrays)
            self._set_weights(weights)
            try:
                return self._decode(kind(**fields), paged), paged.pools
            finally:
                self._set_weights(own)

        return mx.compile(trace)

    def _decode(self, embedded: Embedded, paged: PagedPass) -> mx.array:
        attend = functools.partial(self._cache.attend, paged)
        return self._network.decode(embedded, attend, self._recur)

    def _weights(self) -> list[mx.array]:
        return [module[name] for module, name in self._trainable]

    def _set_weights(self, weights: list[mx.array]) -> None:
        for (module, name), weight in zip(self._trainable, weights, strict=True):
            module[name] = weight
