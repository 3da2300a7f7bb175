"""What block heads and draft models share: several layers of cache, and no guesses."""

from functools import partial

import pytest

from npu_runtime import EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.needs import Load, step_needs
from npu_runtime.diagnostics.outline import Outline
from tests.emulator import hazards
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import checkpoints
from tests.support.block_heads import METHODS, BlockHead, SmallModel, write_drafter
from tests.support.draft_logits import check_beside_lookup

# Of one layer of these drafters, for one token in float32.
KV_BYTES = 2 * 2 * 64 * 4


@pytest.mark.parametrize("method", METHODS)
def test_beside_a_lookup(five_layers, load, monkeypatch, tmp_path, method):
    head, settings = write_drafter(five_layers, tmp_path, method)
    completions, expected = check_beside_lookup(partial(load, five_layers), head, settings, monkeypatch)
    assert completions == expected


@pytest.mark.parametrize("method", ["dflash", pytest.param("draft_model", marks=pytest.mark.full)])
def test_failures_stay_alone(tiny, load, tmp_path, method):
    _, settings = write_drafter(tiny(), tmp_path / "head", method)
    keys = {"max_num_batched_tokens": 64, "max_model_len": 256, "speculative_config": settings | FIXED_DEPTH}
    hazards.check_failures_stay_alone(hazards.load_poisoned(load, tiny(), tmp_path / "model", **keys))


def outlines(folder, settings):
    """Without the drafter, and with it."""
    keys = {"model": folder, "platform": "reference", "max_model_len": 128}
    configs = (EngineConfig(**keys, speculative_config=each) for each in ({"method": "ngram"}, settings))
    return [Outline(config, Architecture(folder)) for config in configs]


def added_bytes(plain, drafting, depth):
    return step_needs(drafting, Load(1, 100, depth)).bytes - step_needs(plain, Load(1, 100, depth)).bytes


@pytest.mark.parametrize("layout", ["z-lab", "deepspec"])
def test_plan_counts_a_block_head(five_layers, tmp_path, layout):
    head = BlockHead(five_layers, layout)
    plain, drafting = outlines(five_layers, head.save(tmp_path) | {"method": "auto"})
    rotary_table_and_mask = (128 + 11) * 64 * 4 + 4
    stored = sum(tensor.nbytes for tensor in head.stored.values())
    assert drafting.weight_bytes - plain.weight_bytes == stored + rotary_table_and_mask
    assert drafting.cache.sizes.head_kv == 3 * KV_BYTES * drafting.cache.limits.block_size
    # One pass reads each matrix, the logit head's included, however many drafts it makes.
    matrices = [
        each for name, each in head.stored.items() if each.dim() == 2 and name.startswith(("la", "fc"))
    ]
    weights = sum(each.nbytes for each in matrices) + head.vocab_size * head.width * 4
    assert added_bytes(plain, drafting, 4) == weights + 3 * KV_BYTES * (103 + 4)


@pytest.mark.parametrize("tied", [False, True])
def test_plan_counts_a_draft_model(five_layers, tmp_path, tied):
    model = SmallModel(tmp_path, tie_word_embeddings=tied)
    plain, drafting = outlines(five_layers, model.settings)
    small = model.target[0]
    layers = sum(each.nbytes for each in small.model.layers.parameters() if each.dim() == 2)
    # It follows the model in a step without drafts too.
    assert added_bytes(plain, drafting, 0) == layers + 2 * KV_BYTES * 101
    passes = 2 * (layers + small.lm_head.weight.nbytes) + 2 * KV_BYTES * (101 + 102)
    assert added_bytes(plain, drafting, 2) == passes + layers + 2 * KV_BYTES * (102 + 3)


def test_each_layer_of_each_pass_takes_room_for_graphs(tmp_path):
    def room(layers):
        settings = SmallModel(tmp_path / str(layers), num_hidden_layers=layers).settings
        keys = {"platform": "ascend_a2", "tensor_parallel_size": 2, "speculative_config": settings}
        return Outline(EngineConfig(model=folder, **keys), Architecture(folder)).traits.max_graphs

    folder = checkpoints.write(tmp_path / "model", "qwen3", head_dim=64)
    assert room(20) < room(2)
