"""The model of a GPU: from launches, bytes and FLOPs to seconds."""

from collections.abc import Iterable
from dataclasses import dataclass

LAUNCH_S = 3e-6  # the GPU's time to start a kernel
ENCODE_S = 2e-6  # the host's time to encode a launch
_BUFFERS_IN_FLIGHT = 10  # MLX's host waits when it is this many command buffers ahead


@dataclass(frozen=True)
class Chip:
    name: str
    bytes_per_s: float
    flops_per_s: float
    buffer_limit: int  # MLX commits a command buffer after this many launches, or Mi elements
    split_k_tiles: int  # MLX splits a product's inner axis if it has at most this many tiles


M4_MAX = Chip("M4 Max", 546e9, 15e12, buffer_limit=50, split_k_tiles=2048)
M4 = Chip("M4", 120e9, 3.75e12, buffer_limit=40, split_k_tiles=1024)
CHIPS = (M4_MAX, M4)


@dataclass(frozen=True)
class Op:
    """The GPU's work for one operation."""

    kind: str
    bytes: float  # read and written
    flops: float = 0
    launches: int = 1
    padded_flops: float = 0  # with the rows that fill up a kernel's tiles
    kv_bytes: float = 0  # for each cached position that the pass reads: lengths are not in shapes
    elements: int = 0  # of its arrays, which is how MLX sizes a command buffer
    tiles: int = 0  # of a product that a chip may split along its inner axis
    split: "Op | None" = None  # what then runs instead

    def on(self, chip: Chip) -> "Op":
        return self.split if self.split and self.tiles <= chip.split_k_tiles else self

    def seconds(self, chip: Chip) -> float:
        """The time without the KV reads: the launches, and the slower of memory and arithmetic."""
        op = self.on(chip)
        arithmetic = max(op.flops, op.padded_flops) / chip.flops_per_s
        return op.launches * LAUNCH_S + max(op.bytes / chip.bytes_per_s, arithmetic)


@dataclass(frozen=True)
class Totals:
    launches: int
    bytes: float
    flops: float
    seconds: float  # for which the GPU is busy

    @classmethod
    def of(cls, ops: Iterable[Op], chip: Chip, kv_positions: float = 0) -> "Totals":
        ops = [op.on(chip) for op in ops]
        kv_bytes = kv_positions * sum(op.kv_bytes for op in ops)
        return cls(
            sum(op.launches for op in ops),
            sum(op.bytes for op in ops) + kv_bytes,
            sum(op.flops for op in ops),
            sum(op.seconds(chip) for op in ops) + kv_bytes / chip.bytes_per_s,
        )


class Pipeline:
    """One pass as the host feeds it to the GPU, a command buffer at a time."""

    def __init__(self, ops: Iterable[Op], chip: Chip) -> None:
        # For each buffer: seconds to encode it, to run it, and to read one KV position in it.
        self._buffers = [[0.0, 0.0, 0.0]]
        launches = elements = 0
        for op in (op.on(chip) for op in ops):
            buffer = self._buffers[-1]
            buffer[0] += op.launches * ENCODE_S
            buffer[1] += op.seconds(chip)
            buffer[2] += op.kv_bytes / chip.bytes_per_s
            launches, elements = launches + op.launches, elements + op.elements
            if max(launches, elements >> 20) > chip.buffer_limit:
                self._buffers.append([0.0, 0.0, 0.0])
                launches = elements = 0

    def seconds(self, build_s: float, kv_positions: float = 0, overlapped: bool = True) -> float:
        """The time of a pass whose graph takes the host `build_s` to build.

        If `overlapped`, the host builds each pass while the GPU runs the one before, and this is
        the steady time between passes. Otherwise the GPU is idle at the start.
        """
        host = gpu = 0.0
        buffer_ends, pass_ends = [], [0.0]
        for _ in range(4 if overlapped else 1):
            host += build_s
            for encode_s, run_s, position_s in self._buffers:
                host += encode_s
                gpu = max(gpu, host) + run_s + position_s * kv_positions
                buffer_ends.append(gpu)
                if len(buffer_ends) > _BUFFERS_IN_FLIGHT:
                    host = max(host, buffer_ends[-1 - _BUFFERS_IN_FLIGHT])
            host = max(host, pass_ends[-1])  # it reads the tokens of the pass before
            pass_ends.append(gpu)
        return pass_ends[-1] - pass_ends[-2]
