"""The hardware, and the limit that its memory sets to a model's single-stream decode."""

import math
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil
from safetensors import safe_open

_VECTOR_FLAGS = re.compile(r"avx.*|amx.*|fma|f16c|asimd.*|i8mm|bf16|sve.*")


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


class ModelSize(NamedTuple):
    vocab_size: int
    weights: int
    weights_per_step: int  # without the experts and the embeddings that one token does not use

    @classmethod
    def of(cls, folder: Path) -> "ModelSize":
        from npu_runtime.checkpoint.architecture import Architecture
        from npu_runtime.moe.spec import MoeSpec

        spec = Architecture(folder).spec
        moe = spec.find(MoeSpec)
        weights, per_step = 0, 0.0
        for name, shape in _tensor_shapes(folder).items():
            if spec.tied_head and name == "lm_head.weight":
                continue
            weights += (size := math.prod(shape))
            if moe and (".experts." in name or (len(shape) == 3 and shape[0] == moe.routing.experts)):
                per_step += size * moe.routing.top_k / moe.routing.experts
            elif spec.tied_head or "embed_tokens" not in name:
                per_step += size
        return cls(spec.vocab_size, weights, round(per_step))


def _tensor_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return shapes
