"""Image files as people send them, and the limits on them."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from transformers import AutoTokenizer
from transformers.image_transforms import convert_to_rgb

from npu_runtime import EngineConfig, InvalidRequestError, SamplingParams, UnsupportedRequestError
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.model import ChatModel
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.images import sources
from npu_runtime.images.decoding import OpenedImage
from npu_runtime.images.formats import TiledFormat, WholeFormat
from npu_runtime.images.resizing import patches_of
from npu_runtime.request_limits import DEFAULT_LIMITS
from tests.chat.prompting import published
from tests.support import images
from tests.support.images import GREEDY, IMAGE_TOKEN, data_url, file_of, picture, png, prompt_with

_PLAIN = (0, 1, 2, 2, 0, [1] * 3, [0] * 3)


@pytest.fixture(scope="module")
def llm(load_seeing):
    limits = {"max_image_bytes": 50_000, "max_image_pixels": 100_000}
    return load_seeing(limit_mm_per_prompt="image=5,video=0", request_limits=limits)


def decoded(file):
    opened = OpenedImage(file, "image 1", DEFAULT_LIMITS)
    image = opened.decode()
    assert image.size == opened.size
    return np.asarray(image)


def with_alpha(mode):
    image = picture(30, 20).convert(mode[:-1])
    image.putalpha(picture(30, 20, seed=1).convert("L"))
    return image


def with_orientation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return file_of(picture(30, 20), kind, exif=exif)


def claiming_size(width, height):
    """A PNG whose header claims this size."""
    file = png(4, 4)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_files_are_decoded_as_transformers_does():
    files = [
        *(with_orientation(orientation, "JPEG") for orientation in range(10)),
        *(with_orientation(6, kind) for kind in ("PNG", "WEBP")),
        *(file_of(picture(30, 20).convert(mode)) for mode in ("L", "1", "P")),
        *(file_of(with_alpha(mode)) for mode in ("RGBA", "LA")),
        file_of(picture(30, 20).convert("P"), "GIF", transparency=40),
        file_of(picture(30, 20).convert("CMYK"), "JPEG"),
        file_of(picture(30, 20), "BMP"),
        file_of(picture(30, 20), "MPO", save_all=True, append_images=[picture(8, 8)]),
    ]
    for file in files:
        image = images.opened(file)
        assert np.array_equal(decoded(file), np.asarray(convert_to_rgb(image.convert("RGBA"))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_leaves_an_image_as_it_is_stored(kind):
    file = file_of(picture(30, 20), kind, exif=b"Exif\0\0no TIFF header", dpi=(72, 72))
    assert np.array_equal(decoded(file), decoded(file_of(picture(30, 20), kind)))


def test_exif_counts_once_wherever_it_is():
    early = with_orientation(6, "PNG")
    start, end = early.index(b"eXIf") - 4, early.index(b"IDAT") - 4
    late = early[:start] + early[end:-12] + early[start:end] + early[-12:]
    lazy = [Image.open(io.BytesIO(file)) for file in (late, with_orientation(6, "TIFF"))]
    upright = np.asarray(images.opened(late))
    assert upright.shape == (30, 20, 3)
    for source in (late, *lazy, *lazy):
        assert np.array_equal(decoded(source), upright)


def test_16_bit_grey_is_scaled():
    grey = np.asarray(picture(30, 20).convert("L"))
    assert np.array_equal(decoded(file_of(Image.fromarray(grey.astype(np.uint16) * 257)))[..., 0], grey)


@settings(max_examples=150)
@given(st.integers(1, 190), st.integers(1, 190), st.integers(5, 70), st.integers(1, 3000), st.booleans())
def test_a_size_gives_the_layout_that_transformers_makes(width, height, longest_edge, least_pixels, splits):
    image = Image.new("RGB", (width, height))
    for wanted in (TiledFormat(*_PLAIN, 12, longest_edge, splits), WholeFormat(*_PLAIN, least_pixels, 3000)):
        layout = wanted.layout_of(width, height)
        assert len(patches_of(image, wanted, layout)) == layout.tokens * wanted.bytes_per_token
        assert layout.tokens <= wanted.most_tokens


def test_base64_as_people_write_it(monkeypatch):
    monkeypatch.setattr(sources, "_BASE64_AT_ONCE", 50)
    file = png(20, 20) + b"\xff" * 7
    for cut in (file, file[:-1], file[:-2]):
        plain = base64.b64encode(cut)
        texts = [plain, plain.rstrip(b"="), base64.urlsafe_b64encode(cut), b"data:image/png;base64," + plain]
        texts.append(base64.encodebytes(cut).replace(b"\n", b"\r\n"))
        given = [*map(sources.Base64, texts), f" DATA:image/PNG;BASE64,{plain.decode()}\n"]
        assert sources.read_sources(given, {}, DEFAULT_LIMITS) == [cut] * len(given)


def test_every_form_of_a_part_gives_the_same_answer(llm, tmp_path):
    file = png(40, 30)
    url = data_url(file)
    (tmp_path / "image.png").write_bytes(file)
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": url, "detail": "high", "file_id": None},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}},
        {"type": "image_pil", "image_pil": picture(40, 30)},
        {"type": "image", "image": file},
        {"type": "image", "image": tmp_path / "image.png"},
    ]
    chats = [[{"role": "user", "content": ["the", part, {"type": "text", "text": "fox"}]}] for part in parts]
    (expected,) = llm.generate(prompt_with(f"[user] the({IMAGE_TOKEN})fox[assistant]", file), GREEDY)
    assert [answer.logprobs for answer in llm.chat(chats, GREEDY)] == [expected.logprobs] * len(parts)
    assert [token for part in llm.stream(chats[0], GREEDY) for token in part.token_ids] == expected.token_ids


def test_images_follow_their_messages_and_typed_placeholders_stay_text(llm):
    first, second = png(9, 9), png(9, 9, seed=1)
    calls = [
        {"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"
    ]
    messages = [
        {"role": "user", "content": f"what is {IMAGE_TOKEN}"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "image", "image": second}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image", "image": first}]},
    ]
    prompt = llm._chat.prompt(Conversation(messages))
    assert prompt.images == (first, second)
    assert prompt.token_ids.count(llm._engine.image_format.image_token_id) == 2


def test_qwens_own_template_shows_images_as_in_transformers(seeing):
    template = published("Qwen3.5-4B")
    config = EngineConfig(model=seeing("qwen3-vl"), chat_template=template)
    image = {"type": "image", "image": png(9, 9)}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": [image, {"type": "text", "text": "or"}, image]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    prompt = ChatModel(Tokenizer.of(config), config, 1000, takes_images=True).prompt(Conversation(messages))
    assert prompt.text.count("<|image_pad|>") == len(prompt.images) == 3
    assert prompt.text == AutoTokenizer.from_pretrained(config.model).apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )


_NOISE = file_of(Image.effect_noise((150, 150), 90))
_ANIMATION = file_of(picture(9, 9), "GIF", save_all=True, append_images=[picture(9, 9, seed=1)])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([png(9, 9), png(40, 40)[:300]], InvalidRequestError, "image 2 is damaged"),
        ([b""], InvalidRequestError, "image 1 is damaged, or is no JPEG"),
        ([file_of(picture(9, 9), "TIFF")], InvalidRequestError, "is no JPEG, PNG, WebP, GIF or BMP"),
        ([file_of(picture(9, 9), "EPS")], InvalidRequestError, "is no JPEG, PNG, WebP, GIF or BMP"),
        ([_ANIMATION], UnsupportedRequestError, "is an animation"),
        (["data:image/png;base64,????"], InvalidRequestError, "not valid base64"),
        (["data:image/png,abcd"], InvalidRequestError, "without `;base64,`"),
        (["image.png"], UnsupportedRequestError, "neither a data URL"),
        (["file:///image.png"], UnsupportedRequestError, "neither a data URL"),
        ([5], InvalidRequestError, "must be a URL, bytes"),
        ([png(402, 2)], InvalidRequestError, "over 200 times the other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(llm, given, error, message):
    with pytest.raises(error, match=message):
        llm.generate(prompt_with(IMAGE_TOKEN * len(given), *given), GREEDY)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([png(9, 9)] * 6, "6 images, but 'limit_mm_per_prompt' allows 5"),
        ([_NOISE] * 3, "'max_image_bytes' is 50000"),
        ([data_url(_NOISE * 3)], "'max_image_bytes' is 50000"),
        ([png(9, 9), claiming_size(400, 300)], "image 2 has 120000 pixels"),
        ([claiming_size(60000, 60000)], "far too many pixels"),
        ([file_of(Image.new("L", (96, 88)))] * 5, "660 tokens with those of its images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_apply_before_any_decoding(llm, monkeypatch, given, message):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompt_with(IMAGE_TOKEN * len(given), *given), GREEDY)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (
            prompt_with("the fox", png(9, 9)),
            "1 images, but its prompt has 0 placeholders; it needs one <image>",
        ),
        (prompt_with(IMAGE_TOKEN * 2, png(9, 9)), "has 2 placeholders"),
        ({"prompt": "the", "multi_modal_data": {"video": []}}, "only key is 'image'"),
        ({"prompt": "the", "images": []}, "may have 'multi_modal_data'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused(llm, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompt, GREEDY)


def test_a_low_detail_and_a_model_without_a_tower_are_refused(llm, load):
    part = {"type": "image_url", "image_url": {"url": data_url(png(9, 9)), "detail": "low"}}
    with pytest.raises(UnsupportedRequestError, match="'detail' cannot be 'low'"):
        llm.chat([{"role": "user", "content": [part]}])
    with pytest.raises(UnsupportedRequestError, match="this model takes no images"):
        load().generate(prompt_with("the", png(9, 9)))


@pytest.mark.parametrize(
    ("name", "keys", "tokens"),
    [
        ("qwen3-vl", {"max_pixels": "1024", "fps": 2}, 16),
        ("qwen3-vl", {"size": {"longest_edge": 4096}}, 64),
        ("idefics3", {"do_image_splitting": "false"}, 9 + 3),
    ],
    ids=str,
)
def test_the_settings_change_the_size_of_an_image(load_seeing, name, keys, tokens):
    llm = load_seeing(name, mm_processor_kwargs=keys, enforce_eager=True)
    (completion,) = llm.generate(prompt_with(IMAGE_TOKEN, png(128, 128)), SamplingParams(max_tokens=1))
    assert completion.num_prompt_tokens == tokens


@pytest.mark.full
def test_pillow_is_imported_only_for_an_image_and_torchvision_never(llm, seeing, tmp_path):
    (tmp_path / "image.png").write_bytes(png(9, 9))
    program = f"""
import pathlib, sys
from npu_runtime import LLM
llm = LLM({str(seeing("qwen3-vl"))!r}, platform="cpu", max_num_seqs=2)
llm.chat([{{"role": "user", "content": "the"}}], None)
assert not {{"PIL", "transformers"}} & sys.modules.keys()
llm.generate({{"prompt": "<image>", "multi_modal_data": {{"image": pathlib.Path("image.png")}}}})
assert "PIL" in sys.modules and "torchvision" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
