"""Images on the emulated chips."""

import pytest

from tests.ascend.conftest import MODELS
from tests.ascend.test_selftest import selftest
from tests.ascend.test_torchair import torchair
from tests.emulator.images import check_images, decode_step_of
from tests.support import images

FULL = pytest.mark.full
# The released towers have heads of 64 and of 72, which take different calls.
_OF_64 = {"hidden_size": 128, "initializer_range": 0.08}
_OF_72 = {"hidden_size": 144, "initializer_range": 0.08}
_TEXT = {"qwen3-vl": {"head_dim": 128}, "qwen3.5": MODELS["qwen3.5"][1], "idefics3": {"head_dim": 64}}


@pytest.mark.parametrize(
    ("chip", "name", "tower", "keys"),
    [
        ("310p", "qwen3-vl", _OF_72, {}),
        pytest.param("a2", "qwen3-vl", _OF_64, {"dtype": "float16"}, marks=FULL),
        pytest.param("a3", "qwen3.5", _OF_72, {"dtype": "bfloat16"}, marks=FULL),
        pytest.param("310p", "idefics3", {}, {}, marks=FULL),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_agree_with_transformers_on_the_ai_core(
    emulate, load_emulated, tmp_path, chip, name, tower, keys
):
    memory = emulate(chip).emulated
    folder = images.write(tmp_path, name, _TEXT[name], tower)
    llm = load_emulated(folder, **keys)
    memory.ran.clear()
    llm.generate(images.mixed_prompts()[3], images.GREEDY.model_copy(update={"logprobs": None}))
    assert memory.ran.kernels
    assert not memory.ran.slow_kernels
    check_images(llm, folder)


@FULL
def test_decoding_after_an_image_costs_what_it_does_without_a_tower(emulate, load_emulated, tmp_path):
    memory = emulate("a2").emulated
    folder = images.write(tmp_path, "qwen3-vl", _TEXT["qwen3-vl"])
    plain = decode_step_of(load_emulated(folder, language_model_only=True), memory, "the fox")
    assert decode_step_of(load_emulated(folder), memory, images.mixed_prompts()[3]) == plain


@FULL
def test_a_traced_graph_decodes_after_an_image(emulate, load_emulated, tmp_path):
    emulate("a2")
    folder = images.write(tmp_path, "qwen3-vl", _TEXT["qwen3-vl"] | {"num_hidden_layers": 1})
    check_images(load_emulated(folder, dtype="float16", **torchair(graph_batch_sizes=[5])), folder)


@FULL
def test_selftest_tries_the_tower(emulate, tmp_path):
    emulate("a2")
    failed, console = selftest(images.write(tmp_path, "qwen3-vl", _TEXT["qwen3-vl"], _OF_72))
    assert not failed
    assert all(f"\n{check:20} ok" in console for check in ("gelu", "packed_attention", "image"))
