"""The gateway's calls to Triton."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import grpc
import numpy as np
import tritonclient.grpc.aio as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from npu_runtime.errors import InvalidRequestError, NpuError, UnavailableError, UnsupportedRequestError
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import check_utf8

_ERRORS = {kind.code: kind for kind in (InvalidRequestError, UnsupportedRequestError, UnavailableError)}
_CODED_MESSAGE = re.compile(r"\[(\w+)\] (?:Error generating stream: )?(.*)", re.DOTALL)
_RETURNED = ("finish_reason", "logprobs", "num_input_tokens", "num_output_tokens", "error_code")
_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_SECONDS_TO_END = 0.1


class Piece(NamedTuple):
    """What is new in one answer."""

    choice: int
    text: str
    finish_reason: str | None
    # For each token, its entry and those of the likeliest others.
    logprobs: list[list[dict[str, Any]]]
    # Counted with one piece of each prompt.
    prompt_tokens: int
    tokens: int


class Upstream:
    def __init__(self, address: str) -> None:
        self._client = triton.InferenceServerClient(address, channel_args=_CHANNEL)

    async def close(self) -> None:
        await self._client.close()

    async def is_ready(self, model: str) -> bool:
        try:
            return bool(await self._client.is_model_ready(model))
        except InferenceServerException as cause:
            if cause.status() == str(grpc.StatusCode.UNAVAILABLE):
                raise UnavailableError(f"Triton does not answer: {cause.message()}") from None
            return False

    async def generate(
        self, model: str, prompts: list[Any], params: SamplingParams, stream: bool
    ) -> AsyncGenerator[Piece, None]:
        """Closing it cancels the answers that have not ended."""
        common = [
            _tensor("sampling_parameters", json.dumps(params.model_dump(exclude_defaults=True))),
            _tensor("stream", stream),
            _tensor("exclude_input_in_output", True),
            *(_tensor(f"return_{name}", True) for name in _RETURNED),
        ]
        requests = [
            {"model_name": model, "inputs": [_prompt_tensor(prompt), *common], "request_id": str(number)}
            for number, prompt in enumerate(prompts)
        ]
        begun, ended = set(), set()
        async with aclosing(self._results(requests)) as results:
            async for result in results:
                number = int(result.get_response().id)
                texts, reasons, logprobs, prompt_tokens, tokens = (
                    result.as_numpy(name).tolist() for name in ("text_output", *_RETURNED[:-1])
                )
                for index, choice in enumerate(range(number * params.n, (number + 1) * params.n)):
                    reason = None if reasons[index] == b"None" else reasons[index].decode()
                    entries = [list(top.values()) for top in json.loads(logprobs[index]) or ()]
                    if choice in ended or not (tokens[index] or entries or reason):
                        continue
                    counted = 0 if number in begun else prompt_tokens[0]
                    yield Piece(choice, texts[index].decode(), reason, entries, counted, tokens[index])
                    begun.add(number)
                    ended.update([choice] if reason else [])
        if len(ended) < len(prompts) * params.n:
            raise UnavailableError("Triton ended the stream before the answer was complete")

    async def _results(self, requests: list[dict[str, Any]]) -> AsyncGenerator[Any, None]:
        """A stream of its own, since Triton cancels only whole streams."""

        async def each_request() -> AsyncIterator[dict[str, Any]]:
            for request in requests:
                yield request

        responses = self._client.stream_infer(each_request())
        try:
            async for result, error in responses:
                if error:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(_let_end(responses), _SECONDS_TO_END)
                    coded = _CODED_MESSAGE.match(error.message())
                    raise (
                        _ERRORS.get(coded[1], NpuError)(coded[2])
                        if coded
                        else UnavailableError(error.message())
                    )
                yield result
        except (InferenceServerException, grpc.RpcError) as cause:
            raise UnavailableError(f"Triton does not answer: {cause}") from None
        finally:
            responses.cancel()


async def _let_end(responses: AsyncIterator[Any]) -> None:
    """Triton 24.10 can never free a model once a stream is cancelled just as its first request ends."""
    async for _ in responses:
        pass


def _prompt_tensor(prompt: str | list[int]) -> Any:
    if isinstance(prompt, str):
        return _tensor("text_input", check_utf8(prompt, "the prompt"))
    if not prompt or not 0 <= min(prompt) <= max(prompt) <= np.iinfo(np.int32).max:
        raise InvalidRequestError("the prompt is empty, or holds a number that is no token id")
    return triton.InferInput("input_ids", [len(prompt)], "INT32").set_data_from_numpy(
        np.array(prompt, np.int32)
    )


def _tensor(name: str, value: str | bool) -> Any:
    array = np.array([value.encode()], dtype=object) if isinstance(value, str) else np.array([value])
    return triton.InferInput(name, [1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
