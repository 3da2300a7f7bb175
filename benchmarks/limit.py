"""The hardware, and the limits that its memory and its arithmetic set."""

import os
import platform
import re
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

_VECTOR_FLAGS = re.compile(r"avx.*|amx.*|fma|f16c|asimd.*|i8mm|bf16|sve.*")
# Rows, inputs and outputs. Which size and layout suit torch best depends on the CPU.
_MATMUL_SHAPES = [(512, 1024, 1024), (512, 2560, 2560)]
_MATMUL_REPEATS = 4


def describe_hardware(threads: int) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    flags = filter(_VECTOR_FLAGS.fullmatch, facts.get("flags", facts.get("Features", "")).split())
    return (
        f"{facts.get('model name', platform.machine())} ({' '.join(flags)}), {threads} threads, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    )


class BandwidthProbe:
    def __init__(self, scratch: Path, threads: int) -> None:
        self._binary = scratch / "bandwidth"
        self._environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"}
        source = Path(__file__).with_name("bandwidth.c")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", self._binary], check=True)

    def bytes_per_second(self) -> float:
        return float(subprocess.check_output([self._binary], env=self._environment))


class MatmulProbe:
    """Times torch's matmul. It lives in a `Worker`, so that torch's threads disturb nobody else."""

    def __init__(self) -> None:
        import torch

        multiplications: dict[torch.dtype, Callable[..., object]] = {
            torch.float32: torch.mm,
            torch.bfloat16: torch.mm,
            torch.int8: torch._int_mm,
        }
        # For each dtype, its calls with their operations.
        self._calls: dict[torch.dtype, list[tuple[Callable[[], object], int]]] = {}
        for dtype, multiply in multiplications.items():
            calls = self._calls[dtype] = []
            for rows, inputs, outputs in _MATMUL_SHAPES:
                x = torch.randint(-100, 100, (rows, inputs)).to(dtype)
                weight = torch.randint(-100, 100, (inputs, outputs)).to(dtype)
                for layout in (weight, weight.T.contiguous().T):
                    calls.append((partial(multiply, x, layout), 2 * rows * inputs * outputs))

    def operations_per_second(self, bits: int) -> float:
        """The best rate in bfloat16 for 16-bit weights, and in int8 for narrower ones.

        The rate in float32 counts if it is higher, as it is on a CPU without instructions for that dtype.
        """
        import torch

        best = 0.0
        for dtype in (torch.bfloat16 if bits == 16 else torch.int8, torch.float32):
            for call, operations in self._calls[dtype]:
                rate = operations / _seconds(call)
                # A call that is far behind would not catch up, and only costs time.
                if rate > best / 2:
                    rate = operations / min(_seconds(call) for _ in range(_MATMUL_REPEATS))
                best = max(best, rate)
        return best


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
