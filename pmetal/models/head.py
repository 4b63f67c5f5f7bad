"""From hidden states to log-probs, in float32, without ever holding a whole batch's logits."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from pmetal.ops.logprob import token_logprobs

LOGIT_ROWS = 128  # enough to keep a matrix product busy; 78 MB of Qwen's logits


class Head:
    """The output layer, which may be the embedding. `None` is for a trunk that gives logits."""

    def __init__(self, layer: nn.Module | None) -> None:
        self.layer = layer

    def __call__(self, hidden: mx.array) -> mx.array:
        if self.layer is None:
            return hidden
        return getattr(self.layer, "as_linear", self.layer)(hidden)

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
        hidden = hidden.astype(mx.float32)
        chunks = [slice(start, start + logit_rows) for start in range(0, len(hidden), logit_rows)]
        layer = self.layer
        dense = isinstance(layer, nn.Linear | nn.Embedding) and "bias" not in layer
        weights = [layer.weight.astype(mx.float32)] if layer is not None and dense else []
        trains_weight = layer is not None and dense and bool(layer.trainable_parameters())

        def forward(hidden: mx.array, *weight: mx.array) -> list[mx.array]:
            project = self._projection(*weight)
            parts: list[list[mx.array]] = []
            for rows in chunks:
                h = _after(hidden[rows], parts)
                part = token_logprobs(project(h), tokens[rows], temperature, differentiable)
                if differentiable:
                    part[2] = mx.vjp(project, [h], [part[2]])[1][0]
                parts.append(part)
            return [mx.concatenate(list(column)) for column in zip(*parts, strict=True)]

        def backward(
            primals: mx.array | list[mx.array], cotangents: list[mx.array], outputs: list[mx.array]
        ) -> list[mx.array]:
            scale = cotangents[0][:, None]
            of_weights = [mx.zeros_like(weight) for weight in weights]
            if trains_weight:
                hidden, weight = primals
                for rows in chunks:
                    h = _after(hidden[rows], [of_weights])
                    slope = token_logprobs(h @ weight.T, tokens[rows], temperature, True)[2]
                    of_weights = [mx.addmm(of_weights[0], slope.T, h * scale[rows])]
            return [scale * outputs[2], *of_weights]

        if differentiable:
            function: Any = mx.custom_function(forward)
            function.vjp(backward)
            logprobs, entropies, _ = function(hidden, *weights)
        else:
            logprobs, entropies = forward(hidden, *weights)
        return logprobs, mx.stop_gradient(entropies)

    def _projection(self, weight: mx.array | None = None) -> Callable[[mx.array], mx.array]:
        return self if weight is None else lambda hidden: hidden @ weight.T


def _after(x: mx.array, earlier: list[list[mx.array]]) -> mx.array:
    """Holds `x` back until the last chunk is done, or MLX would start all chunks at once."""
    return mx.depends([x], earlier[-1])[0] if earlier else x
