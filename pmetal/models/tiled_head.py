"""Computes a 16-bit head's log-probs in float32, from one tile of the vocabulary at a time.

MLX rounds a product to its factors' type, and a bfloat16 logit can be off by 0.06. So each tile is
widened as it is used, and the tiles' results are accumulated. With w the share of the probability
that is in a tile, and H the entropy within it:

    log p(token) = log p(token | its tile) + log w        entropy = sum of w (H - log w)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from pmetal.ops.logprob import token_logprobs
from pmetal.ops.scoring import soft_cap

_ALIGNMENT = 64  # of a tile's width, for the GPU's matrix product


@dataclass(frozen=True)
class TiledHead:
    """Scores `tokens`. A tile's weights and logits together are as large as `logit_rows` rows."""

    tokens: mx.array
    temperature: float
    logit_rows: int
    cap: float | None

    def forward(self, hidden: mx.array, weight: mx.array, with_gradient: bool) -> list[mx.array]:
        """Returns log-probs, entropies and, `with_gradient`, d log-prob / d hidden."""
        starts = self._starts(weight)
        offsets = self.tokens - mx.array(list(starts))[:, None]  # [tiles, rows]
        is_own = (offsets >= 0) & (offsets < starts.step)
        chosen = offsets * is_own  # in the other tiles, the first token stands in
        parts: list[list[mx.array]] = []
        slope: list[mx.array] = []  # the tiles' gradients so far, averaged by their shares
        for start, token in zip(starts, chosen, strict=True):
            earlier = [*parts[-1], *slope] if parts else []
            tile = after(weight[start : start + starts.step], earlier).astype(mx.float32)
            logits = hidden @ tile.T
            logprob, entropy, *of_logits = token_logprobs(
                logits, token, self.temperature, with_gradient, self.cap
            )
            logit = self._capped(mx.take_along_axis(logits, token[:, None], -1)[:, 0])
            log_mass = logit / self.temperature - logprob
            log_total = mx.logaddexp(parts[-1][3], log_mass) if parts else log_mass
            parts.append([logprob, entropy, log_mass, log_total, logit])
            if slope:
                share = mx.exp(log_mass - log_total)[:, None]
                slope = [slope[0] + share * mx.addmm(slope[0], of_logits[0], tile, beta=-1)]
            elif with_gradient:
                slope = [of_logits[0] @ tile]

        logprobs, entropies, log_masses = (mx.stack([x[n] for x in parts]) for n in range(3))
        log_shares = log_masses - log_masses.max(0)
        log_shares -= mx.log(mx.exp(log_shares).sum(0))
        shares = mx.exp(log_shares)
        results = [
            mx.where(is_own, logprobs + log_shares, 0).sum(0),
            (shares * (entropies - log_shares)).sum(0),
        ]
        if with_gradient:  # in the other tiles' gradients, the token now replaces the stand-in
            others = (shares * ~is_own).T / self.temperature
            own = others.sum(1, keepdims=True)
            if self.cap:
                of_cap = 1 - mx.square(mx.stack([x[4] for x in parts], axis=1) / self.cap)
                own, others = own * (of_cap * is_own.T).sum(1, keepdims=True), others * of_cap
            swapped = slope[0] + own * weight[self.tokens]
            results.append(mx.addmm(swapped, others, weight[:: starts.step], alpha=-1))
        return results

    def weight_gradient(
        self, hidden: mx.array, weight: mx.array, logprobs: mx.array, cotangent: mx.array
    ) -> mx.array:
        starts = self._starts(weight)
        tiles: list[mx.array] = []
        own = self._capped((hidden * weight[self.tokens]).sum(-1))
        log_total = (own / self.temperature - logprobs)[:, None]
        scaled = hidden * (cotangent[:, None] / self.temperature)
        for start in starts:
            tile = after(weight[start : start + starts.step], tiles[-1:]).astype(mx.float32)
            is_token = self.tokens[:, None] == mx.arange(start, start + len(tile))
            logits = self._capped(hidden @ tile.T)
            negated = -mx.exp(logits / self.temperature - log_total)
            slopes = mx.where(is_token, -mx.expm1(logprobs)[:, None], negated)
            if self.cap:
                slopes *= 1 - mx.square(logits / self.cap)
            tiles.append((slopes.T @ scaled).astype(weight.dtype))
        return mx.concatenate(tiles)

    def _capped(self, logits: mx.array) -> mx.array:
        return soft_cap(logits, self.cap) if self.cap else logits

    def _starts(self, weight: mx.array) -> range:
        vocab, hidden = weight.shape
        width = self.logit_rows * vocab // (len(self.tokens) + hidden)
        return range(0, vocab, width // _ALIGNMENT * _ALIGNMENT or max(1, width))


def after(x: mx.array, earlier: Sequence[mx.array]) -> mx.array:
    """Holds `x` back until the last chunk is done, or MLX would start all chunks at once."""
    return mx.depends([x], list(earlier))[0] if earlier else x
