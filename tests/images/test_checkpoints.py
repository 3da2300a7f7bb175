"""Checkpoints with a vision tower, in the other forms in which they are published."""

import json
import shutil

import pytest

from npu_runtime import UnsupportedRequestError
from npu_runtime.engine.tokenizer import Tokenizer
from tests.support import fp8, images, int4, quantised
from tests.support.images import GREEDY


@pytest.mark.parametrize(("name", "is_used"), [("idefics3", True), ("qwen3-vl", True), ("qwen3.5", False)])
def test_a_model_made_for_images_takes_the_template_of_its_processor(seeing, tmp_path, name, is_used):
    folder = shutil.copytree(seeing(name), tmp_path / "model")
    newest = folder / "chat_template.jinja"
    newest.unlink()
    quantised.edit_json(folder / "tokenizer_config.json", lambda keys: keys.update(chat_template="{{ 1 }}"))
    assert [*Tokenizer(folder).chat_templates.values()] == ["{{ 1 }}"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 2 }}"}))
    assert [*Tokenizer(folder).chat_templates.values()] == ["{{ 2 }}" if is_used else "{{ 1 }}"]
    newest.write_text("{{ 3 }}")
    assert [*Tokenizer(folder).chat_templates.values()] == ["{{ 3 }}"]


@pytest.mark.full
@pytest.mark.parametrize("write", [fp8.block_fp8, int4.gptq, quantised.compressed])
def test_a_quantised_checkpoint_keeps_its_tower_and_its_bits_for_text(load, tmp_path, write):
    source = images.write(tmp_path / "plain", "qwen3.5", {"hidden_size": 128, "intermediate_size": 128})
    folder = write(source, tmp_path).quantised
    prompts = images.mixed_prompts()
    llm = load(folder, dtype="float32")
    answers = llm.generate(prompts, GREEDY)
    assert llm.stats.encoded_images == 3
    assert answers[1:2] == load(folder, dtype="float32", language_model_only=True).generate(
        prompts[1], GREEDY
    )


@pytest.mark.full
def test_an_index_may_name_a_tower_that_was_never_published(load, seeing, tmp_path, caplog):
    tensors = quantised.read_tensors(seeing("qwen3.5"))
    text = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    folder = quantised.copy_checkpoint(seeing("qwen3.5"), tmp_path / "model", text, "text.safetensors")
    files = {name: "text.safetensors" if name in text else "tower.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    llm = load(folder)
    assert "the vision tower is left out" in caplog.text
    assert llm.generate("the", GREEDY)[0].token_ids
    with pytest.raises(UnsupportedRequestError, match="could not be loaded"):
        llm.generate(images.mixed_prompts()[0], GREEDY)
