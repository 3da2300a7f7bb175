from functools import cache

import pytest

from npu_runtime.config import METHODS, Drafting
from tests.support import checkpoints, heads, routers
from tests.support.block_heads import write_drafter


@pytest.fixture(scope="session")
def speculating(tmp_path_factory):
    """Returns a checkpoint, the oracle of its head if it has one, and its `speculative_config`."""

    @cache
    def make(variant, method):
        keys = {"num_hidden_layers": 5} if method == "eagle3" else {}
        if keys and variant.startswith("qwen3.5"):
            keys["layer_types"] = ["linear_attention", "full_attention"] * 2 + ["linear_attention"]
        source = checkpoints.write(tmp_path_factory.mktemp(variant), variant, routers.make_random, **keys)
        if METHODS[method].proposer:
            return source, None, {"method": method}
        folder = tmp_path_factory.mktemp(method) / "model"
        if METHODS[method].drafting is not Drafting.FROM_STATES:
            return source, *write_drafter(source, folder, method)
        return folder, *heads.add_head(source, folder, method)

    return make


@pytest.fixture(scope="session")
def five_layers(tmp_path_factory):
    """A model with enough layers for a head's taps, and with gains in its norms."""
    return checkpoints.write(tmp_path_factory.mktemp("five-layers"), "qwen3", num_hidden_layers=5)
