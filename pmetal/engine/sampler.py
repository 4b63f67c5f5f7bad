"""Chooses tokens. What is drawn depends only on the logits, the request and the position."""

import mlx.core as mx
import numpy as np

from pmetal.engine.sequence import Feed, SamplingParams
from pmetal.ops.noise import as_words, key_of
from pmetal.ops.sample import sample_tokens

# A temperature or top-p is kept between this and its inverse. Beyond them float32 would turn it
# into 0 or infinity, and a request's own setting would look like a fault of the model.
_TINY = 1e-20


def sample(logits: mx.array, feeds: list[Feed]) -> list[mx.array]:
    """The token that follows each fed token, and its log-prob."""
    places = [(f.seq.request, f.start + 1 + offset) for f in feeds for offset in range(f.count)]
    keys = as_words([key_of(request.key, position) for request, position in places])
    rules = [request.sampling for request, _ in places]
    bounded = np.clip([rule.temperature or 1.0 for rule in rules], _TINY, 1 / _TINY)
    temperatures = mx.array(bounded, mx.float32)
    return sample_tokens(logits, keys, temperatures, _cutoffs(logits, temperatures, rules))


def to_host(tokens: mx.array, logprobs: mx.array) -> list[tuple[int, float]]:
    """Waits for the device."""
    mx.eval(tokens, logprobs)
    return list(zip(np.array(tokens).tolist(), np.array(logprobs).tolist(), strict=True))


def _cutoffs(
    logits: mx.array, temperatures: mx.array, rules: list[SamplingParams]
) -> mx.array | None:
    """Each seq's least logit that survives top-k, and then top-p of what is left."""
    vocab = logits.shape[1]
    counts = [min(rule.top_k or vocab, vocab) if rule.temperature else 1 for rule in rules]
    nucleus = any(rule.top_p < 1 for rule in rules)
    if min(counts) == vocab and not nucleus:
        return None
    if max(counts) == 1:
        return logits.max(-1).astype(mx.float32)
    best = logits if max(counts) == vocab else mx.topk(logits, max(counts))
    best = -mx.sort(-best.astype(mx.float32))
    kept = mx.arange(best.shape[1]) < mx.array(counts)[:, None]
    if nucleus:
        shares = mx.softmax(mx.where(kept, best / temperatures[:, None], -mx.inf), axis=-1)
        top_p = mx.array([max(rule.top_p, _TINY) if rule.top_p < 1 else mx.inf for rule in rules])
        kept &= mx.cumsum(shares, axis=-1, inclusive=False) < top_p[:, None]
    return mx.where(kept, best, mx.inf).min(-1)
