"""Which positions the KV cache keeps for a layer with a sliding window.

A prompt keeps its last window. A completion drops its oldest positions, and the cache counts the
rest from 0. By then the prompt is outside the window, so attention needs no other change.
"""

from pmetal.engine.sequence import DecodeInput

_STEP = 64  # positions are dropped in multiples of this, which is whole pages
SLACK = 2 * _STEP  # the most positions that a completion keeps beyond its window, with its drafts


def prompt_positions(length: int, window: int | None) -> int:
    return min(length, window or length)


def completion_positions(length: int, window: int | None) -> int:
    return min(length, window + SLACK) if window else length


def first_kept(item: DecodeInput, window: int | None) -> int:
    """Drafts may be rolled back, so the window is measured from the tokens that are certain."""
    certain = min(item.start, len(item.seq.ids) - 2)
    return max(0, certain - window) // _STEP * _STEP if window else 0
