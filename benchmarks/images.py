"""The time from an image's file to the first token, beside `transformers`. docs/images.md has the method."""

import argparse
import io
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from npu_runtime import LLM, SamplingParams
from npu_runtime.checkpoint.download import model_folder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."
FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1)
_TOKENS_PER_TILE = 64


def photo(seed: int, width: int = 800, height: int = 600) -> bytes:
    """No two are alike, so no cache helps."""
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def messages_about(file: bytes, question: str = QUESTION) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [{"type": "image", "image": file}, {"type": "text", "text": question}]}
    ]


class Peer:
    """`transformers` with SDPA, which computes only the last token's logits."""

    def __init__(self, dtype: str, processor_settings: dict[str, Any]) -> None:
        folder = model_folder(MODEL)
        self._model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=getattr(torch, dtype), attn_implementation="sdpa"
        )
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        images = Idefics3ImageProcessorPil.from_pretrained(folder, **processor_settings)
        self._processor: Any = Idefics3Processor(images, self._tokenizer, _TOKENS_PER_TILE)

    @torch.inference_mode()
    def first_token(self, file: bytes) -> tuple[int, int]:
        """Returns the prompt's length too."""
        text = self._tokenizer.apply_chat_template(
            messages_about(file), tokenize=False, add_generation_prompt=True
        )
        inputs = self._processor(images=[[Image.open(io.BytesIO(file))]], text=[text], return_tensors="pt")
        logits = self._model(**inputs, logits_to_keep=1).logits
        return int(logits[0, -1].argmax()), inputs["input_ids"].shape[1]


def first_token(llm: LLM, file: bytes, question: str = QUESTION) -> tuple[int, int]:
    (answer,) = llm.chat(messages_about(file, question), FIRST_TOKEN, use_tqdm=False)
    return answer.token_ids[0], answer.num_prompt_tokens


def timed(run: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[float, tuple[int, int]]:
    started = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - started, result


def describe(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--longest-edge", type=int, default=1024, help="1024 makes 5 tiles, 512 one, and the model's 2048 13"
    )
    arguments = parser.parse_args()
    settings = {"size": {"longest_edge": arguments.longest_edge}}
    llm = LLM(MODEL, platform="cpu", dtype=arguments.dtype, max_num_seqs=1, mm_processor_kwargs=settings)
    peer = Peer(arguments.dtype, settings)
    # A thin image has few tiles.
    warm_up = photo(0, height=100)
    first_token(llm, warm_up)
    peer.first_token(warm_up)
    ours, theirs, again = [], [], []
    agreements = 0
    for number in range(1, 1 + arguments.rounds):
        file = photo(number)
        if number % 2:
            own_seconds, own = timed(first_token, llm, file)
            peer_seconds, other = timed(peer.first_token, file)
        else:
            peer_seconds, other = timed(peer.first_token, file)
            own_seconds, own = timed(first_token, llm, file)
        if own[1] != other[1]:
            raise RuntimeError(f"the prompts differ: {own[1]} tokens here, and {other[1]} in transformers")
        agreements += own[0] == other[0]
        ours.append(own_seconds)
        theirs.append(peer_seconds)
        again.append(timed(first_token, llm, file, "What colours does it have?")[0])
    ratios = [peer_seconds / own_seconds for own_seconds, peer_seconds in zip(ours, theirs, strict=True)]
    print(f"{MODEL} in {arguments.dtype}, {own[1]} tokens, {torch.get_num_threads()} threads")
    print(f"triton-npu         {describe(ours, ' s')}")
    print(f"transformers       {describe(theirs, ' s')}")
    print(f"ratio              {describe(ratios, 'x')}")
    print(f"a second question  {describe(again, ' s')}")
    print(f"runs of the tower  {llm.stats.encoded_images - 1} for {2 * arguments.rounds} questions")
    print(f"equal first tokens {agreements} of {arguments.rounds}")


if __name__ == "__main__":
    main()
