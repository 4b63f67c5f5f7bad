"""Compiles the source that MLX would give Apple's compiler, for this CPU."""

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pmetal.files import cache_folder

HERE = Path(__file__).parent
CACHE = cache_folder() / "emulator"  # found at import, since tests move the cache
CLANG = shutil.which("clang++-19") or shutil.which("clang++")

_ATTRIBUTES = {
    "thread_index_in_threadgroup": "self.index",
    "threadgroup_position_in_grid": "uint3{self.group[0], self.group[1], self.group[2]}",
}
_WATCHED = ["-fsanitize=thread,bounds,shift-exponent", "--param=tsan-instrument-func-entry-exit=0"]
# Metal 3 is C++14, less lambdas. A float literal that is promoted would be a double.
_LINT = ["-std=c++14", "-DLINT", "-fsyntax-only", "-Werror", "-Wall", "-Wc++17-extensions"]
_LINT += ["-Wdouble-promotion", "-Wno-unused-const-variable", "-Wno-unused-function"]
_NOT_IN_METAL = re.compile(r"\[[&=]?\]\s*\(|\b(?:goto|new|delete|virtual|throw|long long)\b")


class KernelError(RuntimeError):
    """The kernel breaks a rule of Metal's, when it is compiled or when it runs."""


@dataclass(frozen=True)
class Program:
    entry: ctypes.c_void_p
    buffers: list[str]


@functools.cache
def machine() -> ctypes.CDLL:
    path = _library((HERE / "machine.cpp").read_text(), ["-O2", "-fcf-protection=none"], lint=False)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.run.restype = ctypes.c_char_p
    return library


def build(source: str) -> Program:
    source = re.sub(r"//.*", "", source)
    if found := _NOT_IN_METAL.search(source):
        raise KernelError(f"error: Metal has no `{found[0]}`")
    bound = re.findall(r"(\w+)([*&]) (\w+) \[\[buffer", source)
    if len(bound) > 31:
        raise KernelError(f"error: {len(bound)} buffers, over Metal's 31")
    arguments = [
        f"{'*' if mark == '&' else ''}({kind}*)buffers[{i}]"
        for i, (kind, mark, _) in enumerate(bound)
    ]
    arguments += [_ATTRIBUTES[name] for name in re.findall(r"(\w+) \[\[\1\]\]", source)]
    instance = re.search(r"decltype\((.*?)\)", source)[1]

    cpp = re.sub(r"\[\[.*?\]\]", "", source)
    cpp = re.sub(  # as a plain local, a threadgroup array would be one fiber's own
        r"\bthreadgroup (\w+) (\w+)((?:\[[^\]]+\])+);",
        r'auto& \2 = *(threadgroup \1(*)\3)machine::threadgroup_memory("\2", sizeof(\1\3));',
        cpp,
    )
    if found := re.search(r"\bthreadgroup (?!\w+ ?[*&(]).*", cpp):
        raise KernelError(f"the emulator takes one threadgroup array a statement: {found[0]}")
    cpp = f"""#include "metal.h"
#line 1 "generated.metal"
{cpp}
#ifndef LINT
extern "C" void entry(char* const* buffers, const machine::Thread& self) {{
  {instance}({", ".join(arguments)});
}}
#endif
"""
    machine()  # first, since a kernel's calls are bound to it
    library = ctypes.CDLL(str(_library(cpp, ["-O1", *_WATCHED], lint=True)))
    return Program(ctypes.cast(library.entry, ctypes.c_void_p), [name for *_, name in bound])


def _library(cpp: str, flags: list[str], lint: bool) -> Path:
    headers = [(HERE / name).read_text() for name in ("machine.h", "metal.h")]
    digest = hashlib.sha256(repr((cpp, flags, headers, CLANG, _LINT)).encode()).hexdigest()
    library = CACHE / f"{digest[:24]}.so"
    if not library.exists():
        text = [f"-I{HERE}", "-xc++", "-"]
        if lint and CLANG:
            _run([CLANG, *_LINT, *text], cpp)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            code, built = f"{folder}/code.o", f"{folder}/code.so"
            _run(
                ["g++", "-std=c++17", "-fPIC", "-fno-exceptions", *flags, "-c", *text, "-o", code],
                cpp,
            )
            _run(
                ["gcc", "-shared", code, "-lm", "-o", built]
            )  # linked separately, to leave out the sanitizer's runtime
            Path(built).replace(library)
    return library


def _run(command: list[str], text: str = "") -> None:
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise KernelError(done.stderr[:3000])
