"""Counter-based random numbers: each depends on a key and a counter, not on earlier draws."""

import hashlib

import mlx.core as mx


def key_of(*parts: int | str | tuple[int, ...]) -> int:
    """Hashes `parts`, such as a seed and a token's position, to a 64-bit key."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def as_words(keys: list[int]) -> mx.array:
    """Splits each key into its low and high halves, as uint32 [keys, 2]."""
    return mx.array([[key & 0xFFFFFFFF, key >> 32] for key in keys], mx.uint32)


def random_bits(keys: mx.array, counters: mx.array) -> mx.array:
    """Returns uint32 noise for keys [..., 2] and counters [..., n], as `sample.metal` does."""
    return _mix(_mix(counters ^ keys[..., :1]) ^ keys[..., 1:])


def gumbel(keys: mx.array, counters: mx.array) -> mx.array:
    uniform = ((random_bits(keys, counters) >> 9).astype(mx.float32) + 0.5) * 2.0**-23
    return -mx.log(-mx.log(uniform))


def _mix(x: mx.array) -> mx.array:
    """MurmurHash3's finaliser, a bijection in which each input bit moves every output bit."""
    x = (x ^ (x >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    x = (x ^ (x >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return x ^ (x >> 16)
