"""SmolVLM's real weights. Most images here are one tile, since each tile costs seconds."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from npu_runtime import SamplingParams
from npu_runtime.checkpoint.download import model_folder
from tests.support import images

pytestmark = pytest.mark.full

_TOKENS = 8
# An image that is at least twice as wide as high is two tiles and a small copy.
_SIZE = {"size": {"longest_edge": 1024}}
_ONE_TILE = {"size": {"longest_edge": 512}}


def _disc(colour, background="white", mode="RGB", size=(200, 150)):
    image = Image.new(mode, size, background)
    ImageDraw.Draw(image).ellipse((20, 20, 110, 110), colour)
    return image


_PROMPTS = {
    "a split PNG": (_SIZE, [images.file_of(_disc("red", size=(300, 130)))]),
    "rotated, grey and transparent": (
        _ONE_TILE,
        [
            images.rotated_jpeg(_disc("blue")),
            images.file_of(_disc("black", mode="L")),
            images.file_of(_disc("green", (255, 0, 0, 0), "RGBA")),
        ],
    ),
}


@pytest.fixture(scope="module")
def folder():
    return model_folder(images.SMOLVLM)


@pytest.fixture(scope="module")
def peer(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", _PROMPTS)
def test_greedy_answers_equal_those_of_transformers(load, folder, peer, name):
    settings, files = _PROMPTS[name]
    parts = [{"type": "image", "image": file} for file in files]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What do you see?"}]}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, **settings), tokenizer, 64
    )
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor(images=[list(map(images.opened, files))], text=[text], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    expected = peer.generate(**inputs, max_new_tokens=_TOKENS, do_sample=False)[0, length:].tolist()

    llm = load(folder, dtype="float32", max_model_len=512, max_num_seqs=1, mm_processor_kwargs=settings)
    (answer,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=_TOKENS))
    assert (answer.num_prompt_tokens, answer.token_ids) == (length, expected)
    messages[0]["content"][-1]["text"] = "What colour is it?"
    (second,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=1))
    assert second.num_cached_tokens >= 64
    assert llm.stats.encoded_images == len(files)
