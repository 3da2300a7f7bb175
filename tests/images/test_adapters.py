"""Images in a request for a LoRA adapter."""

import copy

import pytest

from tests.support import adapters, images, oracle


@pytest.mark.parametrize("variant", ["qwen3-vl", pytest.param("idefics3", marks=pytest.mark.full)])
def test_an_adapter_applies_to_the_tokens_of_images_too(load_seeing, seeing, tmp_path, monkeypatch, variant):
    folder = seeing(variant)
    # PEFT changes this copy in place.
    adapted = copy.deepcopy(images.model_of(folder))
    targets = rf".*(language|text)_model{adapters.PROJECTIONS}"
    adapters.write(folder, tmp_path, model=adapted, target_modules=targets)
    llm = load_seeing(variant, enable_lora=True, lora_modules={"x": tmp_path})
    prompt = images.mixed_prompts()[0]
    plain, changed = llm.generate([prompt, prompt], [images.GREEDY, adapters.greedy("x")])
    assert llm.stats.encoded_images == len(prompt["multi_modal_data"]["image"])
    images.check_completion(folder, "float32", oracle.TOLERANCES["float32"], prompt, plain)
    monkeypatch.setattr(images, "model_of", lambda *_: adapted)
    images.check_completion(folder, "float32", oracle.TOLERANCES["float32"], prompt, changed)
