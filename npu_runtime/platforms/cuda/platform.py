"""NVIDIA GPUs. They share their capture code with Ascend, which makes a GPU the nearest real check of it."""

import logging
import os
from functools import cached_property
from importlib import metadata
from subprocess import CalledProcessError
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.accelerator.device import Device, choose_index
from npu_runtime.platforms.accelerator.platform import AcceleratorPlatform, AcceleratorTraits
from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.traits import ModelShape

logger = logging.getLogger(__name__)

# The first release of OpenAI's Triton that the kernels are tested with. It comes with torch 2.10.
_LEAST_COMPILER = (3, 6)
# Ampere's tensor cores are the first that multiply bfloat16.
_LEAST_CAPABILITY = (8, 0)


class CudaDevice(Device):
    collective_backend = "nccl"

    @cached_property
    def runs_kernels(self) -> bool:
        obstacle = self._find_obstacle_to_kernels()
        if obstacle:
            logger.warning("the GPU runs PyTorch's slower operators, since the kernels need %s", obstacle)
        return not obstacle

    @property
    def has_grouped_mm(self) -> bool:
        """Elsewhere torch lacks the call, or reads the groups' sizes on the host."""
        return hasattr(F, "grouped_mm") and self.runtime.get_device_capability(self.torch_device)[0] in (
            9,
            10,
        )

    def new_graph(self) -> Any:
        return self.runtime.CUDAGraph()

    def _find_obstacle_to_kernels(self) -> str:
        if self.runtime.get_device_capability(self.torch_device) < _LEAST_CAPABILITY:
            return "compute capability {}.{} or later".format(*_LEAST_CAPABILITY)
        versions = (each.version.split(".")[:2] for each in metadata.distributions(name="triton"))
        if tuple(map(int, next(versions, ()))) < _LEAST_COMPILER:
            return "the package triton {}.{} or later".format(*_LEAST_COMPILER)
        from npu_runtime.platforms.cuda.kernels.launches import Chip

        try:
            # That package builds its link to the driver at the first use.
            Chip.of(self.torch_device.index)
        except (RuntimeError, OSError, CalledProcessError) as cause:
            return f"a C compiler and Python's headers: {cause}"
        return ""


class CudaTraits(AcceleratorTraits):
    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or 16


class CudaPlatform(AcceleratorPlatform):
    def __init__(self, config: EngineConfig, model: ModelShape, device: CudaDevice) -> None:
        super().__init__(CudaTraits(config, model), device)
        operators = CudaOperators
        fallbacks = list(config.fallback_operators)
        if device.runs_kernels:
            # Imported here, since only torch's CUDA builds bring the compiler.
            from npu_runtime.platforms.cuda.kernel_operators import KernelOperators

            operators = KernelOperators
        elif not (device.has_grouped_mm and self.traits.dtype == torch.bfloat16):
            fallbacks.append("experts")
        self.ops = with_fallbacks(operators, fallbacks)(device.torch_device, self.traits.dtype)

    def describe(self) -> str:
        return f"cuda ({self.device.name})"


def start_cuda(config: EngineConfig, model: ModelShape) -> CudaPlatform:
    if not torch.cuda.is_available():
        cause = (
            "no GPU or driver was found" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        )
        raise ConfigError(f"the cuda platform cannot start: {cause}")
    index = choose_index(config, torch.cuda, "CUDA_VISIBLE_DEVICES")
    torch.cuda.set_device(index)
    if config.world_size > 1:
        # Only clean up after a failed collective: rank 0 must live to answer UNAVAILABLE.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    return CudaPlatform(config, model, CudaDevice(torch.cuda, torch.device("cuda", index)))
