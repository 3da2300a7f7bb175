from functools import cache

import pytest

from npu_runtime.platforms.registry import PLATFORMS
from tests.ascend.emulated_npu import EmulatedNpu
from tests.emulator import scenarios
from tests.support import checkpoints

# Head sizes that take different vendor calls, on architectures that differ in norms, biases and tied heads.
MODELS = {
    "llama-128": ("llama", {"head_dim": 128, "intermediate_size": 96}),
    "qwen3-64": ("qwen3", {"head_dim": 64}),
    "qwen2-48": ("qwen2", {"head_dim": 48}),
    "llama3-256": ("llama3-rope", {"head_dim": 256, "num_attention_heads": 2}),
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(
        lambda name: checkpoints.write(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])
    )


@pytest.fixture
def emulate(monkeypatch):
    """Makes this chip the platform named `emulated`."""

    def emulate(chip, **stack):
        npu = chip if isinstance(chip, EmulatedNpu) else EmulatedNpu(chip, **stack)
        monkeypatch.setitem(PLATFORMS, "emulated", npu.start)
        return npu

    return emulate


@pytest.fixture
def load_emulated(load, checkpoint):
    def load_emulated(model="llama-128", **keys):
        folder = checkpoint(model) if isinstance(model, str) else model
        return load(folder, platform="emulated", **scenarios.CROWDED | scenarios.TWO_SIZES | keys)

    return load_emulated
