"""From hidden states to log-probs, in float32, without ever holding a whole batch's logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from pmetal.models.tiled_head import TiledHead, after
from pmetal.ops.logprob import token_logprobs
from pmetal.ops.scoring import soft_cap

LOGIT_ROWS = 128  # enough to keep a matrix product busy; 78 MB of Qwen's logits


@dataclass(frozen=True)
class Head:
    """The output layer, which may be the embedding. `None` is for a trunk that gives logits.

    The model's logits are `scale` times the layer's outputs, after a soft cap if there is one.
    """

    layer: nn.Module | None
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, hidden: mx.array) -> mx.array:
        logits = self._outputs(hidden)
        logits = soft_cap(logits, self.cap) if self.cap else logits
        return logits if self.scale == 1 else logits.astype(mx.float32) * self.scale

    def logprobs(
        self,
        hidden: mx.array,
        tokens: mx.array,
        temperature: float,
        differentiable: bool,
        logit_rows: int = LOGIT_ROWS,
    ) -> tuple[mx.array, mx.array]:
        """Each token's log-prob, and the entropy that it was drawn from. Each is [tokens].

        A log-prob depends on one hidden state only. So the forward pass keeps that gradient,
        [tokens, hidden], and the backward pass just scales it: no logits are computed twice.
        """
        hidden, temperature, cap = hidden.astype(mx.float32), temperature / self.scale, self.cap
        chunks = [slice(start, start + logit_rows) for start in range(0, len(hidden), logit_rows)]
        layer = self.layer
        dense = isinstance(layer, nn.Linear | nn.Embedding) and "bias" not in layer
        matrix = layer.weight if layer is not None and dense else None
        trained = dict(tree_flatten(layer.trainable_parameters())) if layer is not None else {}
        is_16_bit = matrix is not None and matrix.dtype.size == 2
        tiled = TiledHead(tokens, temperature, logit_rows, cap)

        def forward(hidden: mx.array, *own: mx.array) -> list[mx.array]:
            weight = own[0] if dense and own else matrix
            if weight is not None and is_16_bit:
                return tiled.forward(hidden, weight, differentiable)
            project = self._projection(weight)
            parts: list[list[mx.array]] = []
            for rows in chunks:
                h = after(hidden[rows], parts[-1] if parts else [])
                part = token_logprobs(project(h), tokens[rows], temperature, differentiable, cap)
                if differentiable:
                    part[2] = mx.vjp(project, [h], [part[2]])[1][0]
                parts.append(part)
            return [mx.concatenate(list(column)) for column in zip(*parts, strict=True)]

        def backward(
            primals: mx.array | list[mx.array], cotangents: list[mx.array], outputs: list[mx.array]
        ) -> list[mx.array]:
            scale = cotangents[0][:, None]
            if not trained:
                return [scale * outputs[2]]
            hidden, *own = primals
            if not dense:
                totals = [mx.zeros(x.shape) for x in own]
                project = functools.partial(self._outputs_with, list(trained))
                for rows in chunks:
                    h = after(hidden[rows], totals)
                    logits = project(h, *own)
                    slope = token_logprobs(logits, tokens[rows], temperature, True, cap)[2]
                    _, parts = mx.vjp(functools.partial(project, h), own, [slope * scale[rows]])
                    totals = [total + part for total, part in zip(totals, parts, strict=True)]
                of_own = (total.astype(x.dtype) for total, x in zip(totals, own, strict=True))
                return [scale * outputs[2], *of_own]
            (weight,) = own
            if is_16_bit:
                of_weight = tiled.weight_gradient(hidden, weight, outputs[0], cotangents[0])
            else:
                of_weight = mx.zeros_like(weight)
                for rows in chunks:
                    h = after(hidden[rows], [of_weight])
                    slope = token_logprobs(h @ weight.T, tokens[rows], temperature, True, cap)[2]
                    of_weight = mx.addmm(of_weight, slope.T, h * scale[rows])
            return [scale * outputs[2], of_weight]

        if differentiable:
            function: Any = mx.custom_function(forward)
            function.vjp(backward)
            logprobs, entropies, _ = function(hidden, *trained.values())
        else:
            logprobs, entropies = forward(hidden)
        return logprobs, mx.stop_gradient(entropies)

    def _projection(self, weight: mx.array | None) -> Callable[[mx.array], mx.array]:
        return self._outputs if weight is None else lambda hidden: hidden @ weight.T

    def _outputs_with(self, names: list[str], hidden: mx.array, *weights: mx.array) -> mx.array:
        """For a layer that is more than a matrix, such as one with a bias or an adapter."""
        assert self.layer is not None
        own = self.layer.trainable_parameters()
        self.layer.update(tree_unflatten(list(zip(names, weights, strict=True))))
        try:
            return self._outputs(hidden)
        finally:
            self.layer.update(own)

    def _outputs(self, hidden: mx.array) -> mx.array:
        if self.layer is None:
            return hidden
        return getattr(self.layer, "as_linear", self.layer)(hidden)
