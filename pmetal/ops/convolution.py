"""A short causal convolution over each channel, as a recurrence whose state is its last inputs."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class ShortConvolution:
    """Takes x [rows, length, channels]. The state is [rows, taps - 1, channels]."""

    weight: mx.array  # [channels, taps, 1], as `nn.Conv1d` keeps it
    bias: mx.array | None = None

    def empty_state(self, *inputs: mx.array) -> mx.array:
        channels, taps, _ = self.weight.shape
        return mx.zeros((1, taps - 1, channels), inputs[0].dtype)

    def __call__(self, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        """A sum of shifted products. MLX's own convolution is slow with one channel to a group."""
        (x,) = inputs
        length, whole = x.shape[1], mx.concatenate([state, x], axis=1)
        y: mx.array | float = 0.0 if self.bias is None else self.bias
        for tap in range(self.weight.shape[1]):
            y = y + whole[:, tap : tap + length].astype(mx.float32) * self.weight[:, tap, 0]
        assert isinstance(y, mx.array)
        # A slice keeps all of `whole` in memory, which after one token is hardly more.
        last = slice(1, None) if length == 1 else mx.arange(length, whole.shape[1])
        return y.astype(x.dtype), whole[:, last]

    @staticmethod
    def advance(state: mx.array, lengths: mx.array, *inputs: mx.array) -> mx.array:
        last = lengths[:, None, None] + mx.arange(state.shape[1])[:, None]
        return mx.take_along_axis(mx.concatenate([state, *inputs], axis=1), last, axis=1)
