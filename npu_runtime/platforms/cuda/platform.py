"""NVIDIA GPUs. They share their capture code with Ascend, which makes a GPU the nearest real check of it."""

import logging
import os
from importlib import metadata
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

    @property
    def runs_kernels(self) -> bool:
        compilers = (each.version.split(".")[:2] for each in metadata.distributions(name="triton"))
        has_compiler = tuple(map(int, next(compilers, ()))) >= _LEAST_COMPILER
        return has_compiler and self.runtime.get_device_capability(self.torch_device) >= _LEAST_CAPABILITY

    @property
    def has_grouped_mm(self) -> bool:
        """Elsewhere torch lacks the call, or reads the groups' sizes on the host."""
        return hasattr(F, "grouped_mm") and self.runtime.get_device_capability(self.torch_device)[0] in (
            9,
            10,
        )

    def new_graph(self) -> Any:
        return self.runtime.CUDAGraph()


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
    device = CudaDevice(torch.cuda, torch.device("cuda", index))
    if not device.runs_kernels:
        logger.warning(
            "the GPU runs PyTorch's operators, which are several times slower than the kernels; "
            "those need compute capability %d.%d and the package triton %d.%d, or later ones",
            *_LEAST_CAPABILITY,
            *_LEAST_COMPILER,
        )
    return CudaPlatform(config, model, device)
