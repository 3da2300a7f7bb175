from functools import cache

import pytest

from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.registry import PLATFORMS
from tests.ascend.emulated_npu import EmulatedNpu
from tests.emulator import scenarios
from tests.support import checkpoints

# The 310P's MoE calls need a hidden size that is a multiple of 128, and experts in multiples of 16.
_EXPERTS = {"hidden_size": 128, "num_experts": 16, "moe_intermediate_size": 48}
_GRANITE_EXPERTS = {"hidden_size": 128, "num_local_experts": 16, "intermediate_size": 48}
_HYBRID = {
    "hidden_size": 96,
    "head_dim": 256,
    "num_attention_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "initializer_range": 0.06,
}
# Head sizes that take different vendor calls, on architectures that differ in norms, biases and tied heads.
MODELS = {
    "llama-128": ("llama", {"head_dim": 128, "intermediate_size": 96}),
    "qwen3-64": ("qwen3", {"head_dim": 64}),
    "qwen2-48": ("qwen2", {"head_dim": 48}),
    "llama3-256": ("llama3-rope", {"head_dim": 256, "num_attention_heads": 2}),
    "granite-moe": ("granite-moe", {"head_dim": 64, **_GRANITE_EXPERTS}),
    "qwen3-moe": ("qwen3-moe", {"head_dim": 128, **_EXPERTS}),
    "qwen3.5": ("qwen3.5", _HYBRID),
    "qwen3.5-moe": ("qwen3.5-moe", _HYBRID | _EXPERTS),
    "deepseek-v3": ("deepseek-v3", _LATENT),
    "deepseek-v3-odd": ("deepseek-v3-plain", {}),
}
_GLM_LATENT = _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256}
_FIVE_HEADS = {"num_attention_heads": 5, "num_key_value_heads": 5, "hidden_size": 80}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 4}
_MIXTRAL = {"head_dim": 64, "hidden_size": 128, "num_local_experts": 16, "intermediate_size": 48}
# Families that share most of their calls with those above, and so have fewer tests.
FAMILIES = {
    "mistral": ("mistral", {"head_dim": 128}),
    "granite": ("granite", {"head_dim": 64}),
    "mixtral": ("mixtral", _MIXTRAL),
    "minimax-m2": ("minimax-m2", _MIXTRAL | {"head_dim": 128}),
    "glm4-moe": (
        "glm4-moe",
        {"head_dim": 128, "hidden_size": 128, "n_routed_experts": 16, "moe_intermediate_size": 48},
    ),
    "qwen3-next": ("qwen3-next", _HYBRID | _EXPERTS),
    "gpt-oss": ("gpt-oss", {"num_local_experts": 16}),
    "kimi-k2": ("kimi-k2", _LATENT),
    "glm4-moe-lite": ("glm4-moe-lite", _GLM_LATENT | _FIVE_HEADS),
    "deepseek-v3.2": ("deepseek-v3.2", _LATENT | _INDEXER),
    "glm-5": ("glm-5", _GLM_LATENT | _INDEXER | _FIVE_HEADS),
    "glm-5.2": ("glm-5.2", _GLM_LATENT | _INDEXER),
}


def write(folder, name, *router, **overrides):
    variant, keys = (MODELS | FAMILIES)[name]
    return checkpoints.write(folder, variant, *router, **keys | overrides)


def skip_without(npu, *calls):
    """The oldest torch-npu lacks some calls."""
    if missing := [call for call in calls if not NpuDevice.has_operator(npu, call)]:
        pytest.skip(f"this torch_npu lacks {', '.join(missing)}")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write(tmp_path_factory.mktemp(name), name))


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
        defaults = scenarios.CROWDED | scenarios.TWO_SIZES | {"check_operators": False}
        return load(folder, platform="emulated", **defaults | keys)

    return load_emulated
