"""Samples tokens. A sample depends only on the logits, the request and the token's position."""

import math

import mlx.core as mx
import numpy as np

from pmetal.engine.sequence import DecodeInput, SamplingParams
from pmetal.ops.noise import as_words, key_of
from pmetal.ops.sample import sample_tokens

# A temperature or top-p is kept between this and its inverse. Beyond them float32 would turn it
# into 0 or infinity, and a request's own setting would look like a fault of the model.
_TINY = 1e-20


def sample(logits: mx.array, inputs: list[DecodeInput]) -> list[mx.array]:
    """Returns the token sampled after each input token, and its log-prob, both unevaluated."""
    places = [(f.seq.request, f.start + 1 + offset) for f in inputs for offset in range(f.count)]
    keys = as_words([key_of(request.key, position) for request, position in places])
    params = [request.sampling for request, _ in places]
    bounded = np.clip([p.temperature or 1.0 for p in params], _TINY, 1 / _TINY)
    temperatures = mx.array(bounded, mx.float32)
    return sample_tokens(logits, keys, temperatures, _cutoffs(logits, temperatures, params))


def to_host(tokens: mx.array, logprobs: mx.array) -> list[tuple[int, float]]:
    """Waits for the device, and returns (token, log-prob) pairs."""
    mx.eval(tokens, logprobs)
    return list(zip(np.array(tokens).tolist(), np.array(logprobs).tolist(), strict=True))


def _cutoffs(
    logits: mx.array, temperatures: mx.array, params: list[SamplingParams]
) -> mx.array | None:
    """Returns each row's lowest logit that survives top-k, top-p and min-p; None if all survive."""
    ranked = _ranked_cutoffs(logits, temperatures, params)
    if not any(p.min_p for p in params):
        return ranked
    log_shares = mx.array([math.log(p.min_p) if p.min_p else -math.inf for p in params])
    least = logits.max(-1).astype(mx.float32) + temperatures * log_shares
    return least if ranked is None else mx.maximum(ranked, least)


def _ranked_cutoffs(
    logits: mx.array, temperatures: mx.array, params: list[SamplingParams]
) -> mx.array | None:
    """The cutoffs of top-k and then top-p, which need the logits in order."""
    vocab = logits.shape[1]
    counts = [min(p.top_k or vocab, vocab) if p.temperature else 1 for p in params]
    nucleus = any(p.top_p < 1 for p in params)
    if min(counts) == vocab and not nucleus:
        return None
    if max(counts) == 1:
        return logits.max(-1).astype(mx.float32)
    best = logits if max(counts) == vocab else mx.topk(logits, max(counts))
    best = -mx.sort(-best.astype(mx.float32))
    kept = mx.arange(best.shape[1]) < mx.array(counts)[:, None]
    if nucleus:
        shares = mx.softmax(mx.where(kept, best / temperatures[:, None], -mx.inf), axis=-1)
        top_p = mx.array([max(p.top_p, _TINY) if p.top_p < 1 else mx.inf for p in params])
        kept &= mx.cumsum(shares, axis=-1, inclusive=False) < top_p[:, None]
    return mx.where(kept, best, mx.inf).min(-1)
