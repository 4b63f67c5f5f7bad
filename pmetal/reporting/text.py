"""Formats numbers and untrusted text for a terminal."""

import re
from collections.abc import Sequence

# Control codes, the marks that reverse the direction of text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BARS = "▁▂▃▄▅▆▇█"


def inert(text: object) -> str:
    """Escapes control characters, so that the terminal shows them instead of acting on them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if abs(value) >= 1e9:
        return f"{value:.1e}"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.01 else f"{value:.1e}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def sparkline(values: Sequence[float], width: int) -> str:
    """Draws `values` as at most `width` bars, each showing the mean of consecutive values."""
    count = min(width, len(values))
    shares = [
        values[i * len(values) // count : (i + 1) * len(values) // count] for i in range(count)
    ]
    # The means are scaled down, so that neither they nor their range can overflow.
    means = [sum(value / 4 / len(share) for value in share) for share in shares]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_BARS[round((mean - low) / (high - low or 1) * 7)] for mean in means)
