"""An emulated replacement for `mx.fast.metal_kernel`."""

import ctypes
import functools
import math

import mlx.core as mx
import numpy as np

from tests.emulator.compiler import KernelError, build, machine

_traces = []  # for each trace in progress: its launches' inputs, how to run them, and their results


def emulated_compile(function):
    """Does what `mx.compile` does on a Mac, for a function that launches kernels.

    MLX itself traces, simplifies and caches the graph, cut open at each launch: the kernel's inputs
    are further outputs, and its results are constant buffers. A call then evaluates each launch's
    inputs in turn, and fills its buffers before anything reads them.
    """
    launches_of = []

    def cut_open(*arguments):
        _traces.append(launches := [])
        try:
            outputs = function(*arguments)
        finally:
            _traces.pop()
        launches_of.append([launch[1:] for launch in launches])
        return outputs, [inputs for inputs, *_ in launches], len(launches_of) - 1

    compiled = mx.compile(cut_open)

    def call(*arguments):
        outputs, all_inputs, trace = compiled(*arguments)
        for inputs, (run, buffers) in zip(all_inputs, launches_of[trace], strict=True):
            for buffer, result in zip(buffers, run(inputs), strict=True):
                np.asarray(buffer.view(mx.uint8))[...] = np.asarray(result.view(mx.uint8))
        mx.eval(outputs)  # the next call fills the buffers again
        return outputs

    return call


def _any_is_traced(arrays):
    """A kernel's check may run during a trace, on arrays of its own."""
    try:
        mx.async_eval([mx.stop_gradient(x) for x in arrays])
    except ValueError:
        return True
    return False


class EmulatedKernel:
    """Runs a kernel on the CPU. It evaluates its inputs, so a trace needs `emulated_compile`."""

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
        if _traces and _any_is_traced(inputs):
            results = [mx.array(np.zeros(shape)).astype(dtype) for shape, dtype in outputs]
            mx.eval(results)
            run = functools.partial(self._run, program, outputs=outputs, grid=grid)
            _traces[-1].append((inputs, run, results))
            return mx.depends(results, list(inputs))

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
            if name.startswith("pool"):
                assert memoryview(x).c_contiguous, f"MLX would copy {name} at every launch"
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
