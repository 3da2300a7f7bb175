"""Kernels that run in another process: a build for another architecture, or one with a sanitizer."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from npu_runtime.platforms.cpu.library import KernelError, Kernels, best_instruction_set

_SOURCE = Path(__file__).parents[2]
# With more optimisation or debug information, the unrolled loops take many minutes to compile.
_SANITIZE = "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1 -fno-sanitize-recover=all -fsanitize="
_AARCH64 = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
]
_QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

# Name: instruction set, CMake arguments, and the command that runs the program.
BUILDS = {
    "neon-under-qemu": ("neon", _AARCH64, [*_QEMU, "-cpu", "cortex-a72"]),
    "neon-dot-under-qemu": ("neon_dot", _AARCH64, [*_QEMU, "-cpu", "neoverse-n1"]),
    "neon-i8mm-under-qemu": ("neon_i8mm", _AARCH64, [*_QEMU, "-cpu", "max"]),
    "address-sanitizer": (best_instruction_set(), [_SANITIZE + "address,undefined"], []),
    # The thread sanitizer cannot start under every kernel's address randomisation.
    "thread-sanitizer": (best_instruction_set(), [_SANITIZE + "thread"], ["setarch", "-R"]),
}


class HostedKernels(Kernels):
    def __init__(self, build):
        super().__init__("portable", threads=1)
        self.instruction_set, options, launcher = BUILDS[build]
        folder, target = _SOURCE / "build" / build, f"kernel_host_{self.instruction_set}"
        options = ["-DNPU_KERNEL_HOST=ON", "-DCMAKE_BUILD_TYPE=Release", *options]
        subprocess.run(["cmake", "-S", _SOURCE, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--target", target, "--parallel", "2"], check=True)
        self._process = subprocess.Popen(
            [*launcher, folder / target], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def close(self):
        self._process.stdin.close()
        assert self._process.wait() == 0

    def launch(self, name, *arguments):
        spans = _memory_spans([value for value in arguments if isinstance(value, torch.Tensor)])
        message = [_sized(name.encode()), struct.pack("q", len(spans))]
        message += [_sized(ctypes.string_at(span.start, len(span))) for span in spans]
        message += [struct.pack("q", len(arguments)), *(_encode(value, spans) for value in arguments)]
        self._process.stdin.write(b"".join(message))
        self._process.stdin.flush()
        error = self._read()
        for span in spans:
            ctypes.memmove(span.start, self._read(), len(span))
        if error:
            raise KernelError(error.decode())

    def _read(self):
        header = self._process.stdout.read(8)
        assert header, "the kernel host died; its report is in the captured output"
        return self._process.stdout.read(*struct.unpack("q", header))


def _memory_spans(tensors):
    """The addresses that the tensors cover, with overlapping views joined."""
    spans = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
        if spans and span.start < spans[-1].stop:
            span = range(spans[-1].start, max(span.stop, spans.pop().stop))
        spans.append(span)
    return spans


def _encode(value, spans):
    if not isinstance(value, torch.Tensor):
        return struct.pack("qd" if isinstance(value, float) else "qq", -1, value or 0)
    index = next(index for index, span in enumerate(spans) if value.data_ptr() in span)
    return struct.pack("qq", index, value.data_ptr() - spans[index].start)


def _sized(data):
    return struct.pack("q", len(data)) + data
