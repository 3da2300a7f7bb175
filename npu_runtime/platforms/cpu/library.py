"""Loads the native kernels, and runs or records calls to them. csrc/library.h is the other side."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.cpu.memory import ActivationPool
from npu_runtime.validation import quote

# A tensor stands for its address, and None for a null pointer.
Argument = Tensor | int | float | None

ELEMENT_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
INT8_CODE = ELEMENT_CODES[torch.int8]
ROUNDING_BFLOAT16_CODE = 4
INT4_CODE = 5
# The builds that multiply bfloat16 by bfloat16.
BFLOAT16_BUILDS = frozenset({"avx512_bf16", "amx", "neon_i8mm"})
# The builds that keep bfloat16 weights in about 12 bits, as in csrc/compact_panel.h.
COMPACTING_BUILDS = frozenset({"avx512_bf16", "avx512_vnni", "avx512", "avx2"})
_BEST_FIRST = (
    ("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"),
    ("neon_i8mm", "neon_dot", "neon", "portable"),
)
_BUILD_VARIABLE = "TRITON_NPU_CPU_KERNELS"


class KernelError(RuntimeError):
    """A kernel refused its input."""


@dataclass
class Program:
    """Recorded kernel calls, with the tensors that they point into, and the host's calls between them."""

    parts: list[bytearray | Callable[[], object]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)

    def add(self, code: bytes) -> None:
        if self.parts and isinstance(self.parts[-1], bytearray):
            self.parts[-1] += code
        else:
            self.parts.append(bytearray(code))


@cache
def _load(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(resources.files("npu_runtime") / "lib" / f"libkernels_{instruction_set}.so"))
    library.npu_best_instruction_set.restype = ctypes.c_char_p
    library.npu_create_pool.restype = ctypes.c_void_p
    library.npu_destroy_pool.argtypes = [ctypes.c_void_p]
    library.npu_scratch_bytes.argtypes = [ctypes.c_int64, ctypes.c_int64]
    library.npu_scratch_bytes.restype = ctypes.c_int64
    library.npu_find_kernel.argtypes = [ctypes.c_char_p, ctypes.c_int64]
    library.npu_find_kernel.restype = ctypes.c_int64
    library.npu_run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
    library.npu_run.restype = ctypes.c_char_p
    return library


def best_instruction_set() -> str:
    name: bytes = _load("portable").npu_best_instruction_set()
    return name.decode()


def usable_instruction_sets() -> tuple[str, ...]:
    """The builds that this CPU can run, the best first."""
    best = best_instruction_set()
    family = next(family for family in _BEST_FIRST if best in family)
    return family[family.index(best) :]


def chosen_instruction_set() -> str:
    usable = usable_instruction_sets()
    name = os.environ.get(_BUILD_VARIABLE, "").strip().lower() or usable[0]
    if name not in usable:
        raise ConfigError(
            f"{_BUILD_VARIABLE} is {quote(name)}, but this CPU can run only {', '.join(usable)}"
        )
    return name


class Kernels:
    """One build of the kernels with its threads and its activation memory. For one caller at a time."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.instruction_set = instruction_set
        self.threads = threads
        self.activations = ActivationPool()
        self._library = _load(instruction_set)
        self._pool = self._library.npu_create_pool(threads)
        # At exit, a daemon thread may still be inside a kernel.
        weakref.finalize(self, self._library.npu_destroy_pool, self._pool).atexit = False
        self._encodings: dict[str, tuple[int, struct.Struct]] = {}
        self._recording: Program | None = None

    def scratch_bytes(self, in_features: int) -> int:
        """About the most that the kernels allocate for themselves, if no weight has more inputs."""
        return int(self._library.npu_scratch_bytes(self.threads, in_features))

    def launch(self, name: str, *arguments: Argument) -> None:
        if name not in self._encodings:
            self._encodings[name] = self._find(name, arguments)
        index, layout = self._encodings[name]
        words = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments]
        code = layout.pack(index, *words)
        if self._recording is None:
            self.run(code)
            return
        self._recording.add(code)
        self._recording.tensors += [
            value for value in arguments if isinstance(value, Tensor) and not self.activations.holds(value)
        ]

    def launch_on_host(self, call: Callable[[], object]) -> None:
        """Runs or records a Python call, in order with the kernel calls."""
        if self._recording is None:
            call()
        else:
            self._recording.parts.append(call)

    def run(self, code: bytes) -> None:
        """One native call, during which ctypes releases the GIL."""
        if error := self._library.npu_run(self._pool, code, len(code)):
            raise KernelError(error.decode())

    @contextmanager
    def recording(self) -> Iterator[Program]:
        """Launches inside this context are recorded and not run."""
        self._recording = Program()
        try:
            yield self._recording
        finally:
            self._recording = None

    def _find(self, name: str, arguments: tuple[Argument, ...]) -> tuple[int, struct.Struct]:
        index = self._library.npu_find_kernel(name.encode(), len(arguments))
        if index < 0:
            raise KernelError(
                f"this build has no kernel {name} with {len(arguments)} arguments; reinstall it"
            )
        return index, struct.Struct(
            "q" + "".join("d" if isinstance(value, float) else "q" for value in arguments)
        )
