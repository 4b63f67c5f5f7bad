"""An emulated replacement for `mx.fast.metal_kernel`."""

import ctypes
import functools
import math

import mlx.core as mx
import numpy as np

from tests.emulator.compiler import KernelError, build, machine


class EmulatedKernel:
    """Runs a kernel on the CPU. It evaluates its inputs, so it cannot run under `mx.compile`."""

    def __init__(self, name, input_names, output_names, source, header="", compile_options=None):
        assert compile_options in (None, {"math_mode": "safe"}), "only IEEE arithmetic is emulated"
        self._definition = (name, tuple(input_names), tuple(output_names), source, header)

    def __call__(self, *, inputs, template, output_shapes, output_dtypes, grid, threadgroup):
        threads = threadgroup[0]
        assert tuple(threadgroup) == (grid[0], 1, 1) and threads % 32 == 0, "not emulated"
        if threads > 1024:
            raise KernelError(f"{threads} threads in a threadgroup, over Metal's 1024")
        kinds = tuple((x.dtype, _shape_of_same_kind(x)) for x in inputs)
        program = _program(self._definition, kinds, tuple(output_dtypes), tuple(template))
        outputs = list(zip(output_shapes, output_dtypes, strict=True))

        @mx.custom_function
        def launch(*arrays):
            return self._run(program, arrays, outputs, grid)

        @launch.vjp
        def _(*_):
            raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")

        return list(launch(*inputs))

    def _run(self, program, inputs, outputs, grid):
        _, input_names, output_names, *_ = self._definition
        memory = {}
        for name, x in zip(input_names, inputs, strict=True):
            memory[name] = np.array(x.reshape(-1).view(mx.uint8))  # NumPy has no bfloat16
            memory[f"{name}_shape"] = np.array(x.shape, np.int32)
        for name, (shape, dtype) in zip(output_names, outputs, strict=True):
            memory[name] = np.empty(math.prod(shape) * dtype.size, np.uint8)

        names, count = program.buffers, len(program.buffers)
        fault = machine().run(
            program.entry,
            *grid,
            count,
            count - len(outputs),
            (ctypes.c_char_p * count)(*(name.encode() for name in names)),
            (ctypes.c_void_p * count)(*(memory[name].ctypes.data for name in names)),
            (ctypes.c_size_t * count)(*(memory[name].nbytes for name in names)),
        )
        if fault:
            raise KernelError(fault.decode())
        return [
            mx.array(memory[name]).view(dtype).reshape(shape)
            for name, (shape, dtype) in zip(output_names, outputs, strict=True)
        ]


def _shape_of_same_kind(x):
    """MLX passes a scalar by reference, under 8 elements as `constant`, and more as `device`."""
    return () if x.ndim == 0 else (1,) if x.size < 8 else (8,)


@functools.cache
def _program(definition, kinds, output_dtypes, template):
    """Compiles the source that MLX generates. Exporting a call yields that source with no GPU."""
    kernel = mx.fast.metal_kernel(*definition)

    def call(*inputs):
        shapes = [(1,)] * len(output_dtypes)
        return kernel(
            inputs=list(inputs),
            template=list(template),
            output_shapes=shapes,
            output_dtypes=list(output_dtypes),
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )

    records = []
    mx.export_function(records.append, call, *(mx.zeros(shape, dtype) for dtype, shape in kinds))
    (record,) = (record for record in records if record.get("name") == "CustomKernel")
    return build(record["arguments"][1])
