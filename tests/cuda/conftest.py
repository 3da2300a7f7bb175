"""The GPU's kernels run on a GPU if there is one, and otherwise in the interpreter of OpenAI's Triton."""

import os

import pytest
import torch

from npu_runtime import EngineConfig
from npu_runtime.platforms.cuda.platform import start_cuda
from npu_runtime.platforms.reference.platform import ReferencePlatform

if not torch.cuda.is_available():
    # The compiler reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def start():
    """Starts a platform with the kernels, for a model's shape."""
    from npu_runtime.platforms.cuda.kernel_operators import KernelOperators
    from npu_runtime.platforms.cuda.kernels.launches import Chip

    def start(model, config=None):
        config = config or EngineConfig(model="unused")
        if torch.cuda.is_available():
            platform = start_cuda(config, model)
            assert isinstance(platform.ops, KernelOperators)
            return platform
        platform = ReferencePlatform(config, model)
        if platform.traits.dtype == torch.bfloat16:
            pytest.skip("the interpreter cannot compute in bfloat16")
        platform.ops = KernelOperators(torch.device("cpu"), platform.traits.dtype)
        # Few processors make few splits, which keeps the interpreter quick.
        platform.ops.chip = Chip(processors=6, shared_bytes=99 << 10)
        return platform

    return start
