"""The requests of a load test, in the tensors of the model that gets them."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from npu_runtime.errors import ConfigError

# Common enough to be one token each.
_WORDS = (
    *("time", "year", "people", "way", "day", "thing", "life", "world", "school", "state", "family", "group"),
    *(
        "country",
        "problem",
        "hand",
        "part",
        "place",
        "case",
        "week",
        "system",
        "work",
        "night",
        "home",
        "water",
    ),
)
_PATIENCE_SECONDS = 10

InputMaker = Callable[[str, int], dict[str, Any]]


def random_prompts(words: int) -> Iterator[str]:
    """Unseeded, so that the server's prefix cache knows none from an earlier run."""
    while True:
        yield " ".join(random.choices(_WORDS, k=words))


def input_maker(url: str, model: str) -> InputMaker:
    """From a prompt and the answer's length to perf_analyzer's inputs."""
    try:
        with triton.InferenceServerClient(url) as client:
            names = {
                each.name
                for each in client.get_model_metadata(model, client_timeout=_PATIENCE_SECONDS).inputs
            }
    except InferenceServerException as cause:
        raise ConfigError(f"cannot reach the model {model!r} over gRPC at {url}: {cause.message()}") from None
    for name, maker in (("messages", _for_chat), ("max_tokens", _for_ensemble), ("text_input", for_engine)):
        if name in names:
            return maker
    raise ConfigError(f"the model {model!r} has neither a 'text_input' nor a 'messages' input")


def for_engine(prompt: str, tokens: int) -> dict[str, Any]:
    return {"text_input": [prompt], "return_num_output_tokens": [True], **_streaming(tokens)}


def _for_chat(prompt: str, tokens: int) -> dict[str, Any]:
    return {"messages": [json.dumps([{"role": "user", "content": prompt}])], **_streaming(tokens)}


def _for_ensemble(prompt: str, tokens: int) -> dict[str, Any]:
    return {"text_input": [prompt], "max_tokens": [tokens], "end_id": [-1], "stream": [True]}


def _streaming(tokens: int) -> dict[str, Any]:
    params = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"stream": [True], "sampling_parameters": [json.dumps(params)]}
