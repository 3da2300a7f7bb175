"""Images through Triton and the gateway."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image, ImageDraw

from npu_runtime import SamplingParams
from npu_runtime.checkpoint.download import model_folder
from tests.server.harness import Server, text_of, write_repository
from tests.support import images
from tests.support.image_host import image_host
from tests.support.images import IMAGE_TOKEN, data_url, png
from tests.support.ranks import ROOT

pytestmark = pytest.mark.full

FIRST, SECOND = png(60, 40), png(30, 50, seed=1)
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return images.write(tmp_path_factory.mktemp("qwen3-vl"), "qwen3-vl")


@pytest.fixture(scope="module")
def host():
    with image_host(FIRST) as server:
        yield server


@pytest.fixture(scope="module")
def seeing(folder, host, tmp_path_factory):
    settings = {
        "model": folder,
        "platform": "cpu",
        "max_num_seqs": 4,
        "allowed_media_domains": [host.address],
    }
    # Requests with images then wait for each other.
    settings["request_limits"] = {"max_open_pixel_bytes": 1}
    repository = write_repository(tmp_path_factory.mktemp("models"), llm=settings)
    with Server("--model-repository", repository, openai=True) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def local(load, folder):
    return load(folder)


@pytest.fixture(scope="module")
def expected(local):
    content = ["the", {"type": "image", "image": FIRST}, "and", {"type": "image", "image": SECOND}]
    return local.chat([{"role": "user", "content": content}], SamplingParams(**GREEDY))[0]


def tensor_of(*files):
    return np.array([base64.b64encode(file) for file in files], dtype=object)


def chat(server, *urls, **keys):
    first, second = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    content = [{"type": "text", "text": "the"}, first, {"type": "text", "text": "and"}, second]
    messages = [{"role": "user", "content": content}]
    return server.openai().chat.completions.create(model="llm", messages=messages, **GREEDY, **keys)


def test_the_image_tensor_and_a_damaged_image_beside_it(seeing, local):
    text = f"the {IMAGE_TOKEN} and {IMAGE_TOKEN}"
    (answer,) = local.generate(images.prompt_with(text, FIRST, SECOND), SamplingParams(**GREEDY))
    inputs = {"sampling_parameters": GREEDY, "exclude_input_in_output": True, "return_error_code": True}
    with seeing.grpc() as stream:
        stream.send(text, "damaged", image=tensor_of(FIRST, SECOND[:200]), **inputs)
        stream.send(text, "whole", image=tensor_of(FIRST, SECOND), return_num_input_tokens=True, **inputs)
        responses = [*stream.until_final(), *stream.until_final()]
    assert text_of(each for each in responses if each.request_id == "whole") == answer.text
    assert {each.outputs.get("num_input_tokens") for each in responses} == {answer.num_prompt_tokens, None}
    (error,) = filter(None, (each.error for each in responses))
    assert error.startswith("[INVALID_ARG] Error generating stream: image 2 is damaged")
    body = {"text_input": text, "image": [each.decode() for each in tensor_of(FIRST, SECOND)]}
    status, result = seeing.generate(body | {"parameters": GREEDY})
    assert (status, result["text_output"]) == (200, text + answer.text)
    assert seeing.counter("encoded_images") > 0


def test_a_file_near_the_limit_passes_the_guard(seeing):
    padded = FIRST + bytes(19 << 20)
    with seeing.grpc() as stream:
        responses = stream.ask(IMAGE_TOKEN, image=tensor_of(padded), sampling_parameters=GREEDY)
        assert not any(each.error for each in responses)
        (refusal,) = stream.ask(IMAGE_TOKEN, image=tensor_of(padded + bytes(2 << 20)))
    assert "'max_image_bytes'" in refusal.error


def test_all_three_apis_give_the_same_answer_and_count(seeing, expected):
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: chat(seeing, data_url(FIRST), data_url(SECOND)), range(4)))
    for answer in answers:
        assert answer.choices[0].message.content == expected.text
        assert answer.usage.prompt_tokens == expected.num_prompt_tokens

    parts = [
        {"type": "input_image", "image_url": data_url(file), "detail": "auto"} for file in (FIRST, SECOND)
    ]
    content = [
        {"type": "input_text", "text": "the"},
        parts[0],
        {"type": "input_text", "text": "and"},
        parts[1],
    ]
    response = seeing.openai().responses.create(
        model="llm", input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=6
    )
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.num_prompt_tokens)

    sources = [
        {"type": "base64", "media_type": "image/png", "data": each.decode()}
        for each in tensor_of(FIRST, SECOND)
    ]
    parts = [{"type": "image", "source": source} for source in sources]
    content = [{"type": "text", "text": "the"}, parts[0], {"type": "text", "text": "and"}, parts[1]]
    asked = {"model": "llm", "messages": [{"role": "user", "content": content}]}
    message = seeing.anthropic().messages.create(**asked, max_tokens=6, extra_body={"temperature": 0})
    assert message.content[0].text == expected.text
    assert seeing.anthropic().messages.count_tokens(**asked).input_tokens == expected.num_prompt_tokens
    assert json.loads(seeing.ask_gateway("/tokenize", asked)[1])["count"] == expected.num_prompt_tokens


def test_the_gateway_fetches_only_from_listed_hosts(seeing, host, expected):
    assert chat(seeing, f"{host.url}/image", data_url(SECOND)).choices[0].message.content == expected.text
    assert host.paths == ["/image"]
    with image_host(FIRST) as other:
        for url in (f"{other.url}/image", f"{host.url}/to/{other.url}/image"):
            with pytest.raises(openai.BadRequestError, match="not in 'allowed_media_domains'"):
                chat(seeing, url, data_url(SECOND))
        assert not other.paths


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        (b"no image", {}, "image 2 is damaged, or is no JPEG"),
        (SECOND[:200], {"stream": True}, "image 2 is damaged"),
        (SECOND, {"extra_body": {"mm_processor_kwargs": {"max_pixels": 9}}}, "cannot change how its images"),
    ],
    ids=["header", "pixels", "settings"],
)
def test_the_gateway_refuses_with_the_cause(seeing, file, keys, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(seeing, data_url(FIRST), data_url(file), **keys)


def test_the_client_example_on_real_weights(tmp_path):
    disc = Image.new("RGB", (200, 200), "white")
    ImageDraw.Draw(disc).ellipse((30, 30, 170, 170), "red")
    disc.save(tmp_path / "disc.png")
    settings = {"model": model_folder(images.SMOLVLM), "platform": "cpu", "max_model_len": 512}
    settings |= {"max_num_seqs": 1, "mm_processor_kwargs": {"do_image_splitting": False}}
    with Server(
        "--model-repository", write_repository(tmp_path / "models", llm=settings), openai=True
    ) as server:
        server.wait_until_ready()
        arguments = ["What colour is the circle?", tmp_path / "disc.png", "--max-tokens=12"]
        command = [sys.executable, ROOT / "client_examples" / "ask_about_images.py", *arguments]
        answer = subprocess.check_output([*command, f"--url={server.address('openai')}"], text=True)
    assert "red" in answer.lower()
