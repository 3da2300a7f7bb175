import pytest
import torch

from npu_runtime.platforms.cuda.platform import CudaPlatform
from npu_runtime.platforms.registry import PLATFORMS
from tests.emulator.memory import EmulatedMemory
from tests.emulator.runtime import Runtime
from tests.platforms.test_cuda import EmulatedGpu


@pytest.fixture
def gpu(monkeypatch):
    """The device of the platform named `emulated_cuda`."""
    device = EmulatedGpu(Runtime(EmulatedMemory(), total_bytes=256 << 20))
    monkeypatch.setitem(PLATFORMS, "emulated_cuda", lambda config, model: CudaPlatform(config, model, device))
    return device


@pytest.fixture(autouse=True)
def _no_operator_falls_back_on_a_gpu(caplog):
    """The load would put a wrong kernel back on PyTorch, and the test would then pass."""
    yield
    if torch.cuda.is_available():
        assert not [each.message for each in caplog.get_records("call") if "PyTorch fallback" in each.message]
