import pytest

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
