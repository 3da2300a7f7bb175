"""The tensors of Triton's vLLM backend, and a few more for ensembles. docs/requests.md describes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from npu_runtime.engine.completion import Completion
from npu_runtime.errors import (
    CancelledError,
    InvalidRequestError,
    NpuError,
    cannot_pool,
    cannot_see,
)
from npu_runtime.request_limits import ID_BYTES, RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton.tensors import QUEUEING_KEYS, Inputs, Interface, failure_of, response_of, strings
from npu_runtime.triton.updates import TAG_INPUT, Tag
from npu_runtime.validation import Settings

NO_ID = -1
EMBEDDING_INPUT = "embedding_request"
SCORE_INPUT = "score_request"

_ON_REQUEST = {
    "finish_reason": ("STRING", [-1]),
    "cumulative_logprob": ("FP32", [-1]),
    "logprobs": ("STRING", [-1]),
    "num_input_tokens": ("UINT32", [1]),
    "num_output_tokens": ("UINT32", [-1]),
    "num_cached_tokens": ("UINT32", [1]),
    "stop_reason": ("STRING", [-1]),
    "prompt_logprobs": ("STRING", [1]),
    "cancel_handle": ("STRING", [1]),
}
_INTERFACE = Interface(
    required={},
    optional={
        "text_input": ("STRING", [1]),
        "input_ids": ("INT32", [-1]),
        "image": ("STRING", [-1]),
        "stream": ("BOOL", [1]),
        "sampling_parameters": ("STRING", [1]),
        "exclude_input_in_output": ("BOOL", [1]),
        **{f"return_{name}": ("BOOL", [1]) for name in (*_ON_REQUEST, "embedding", "error_code")},
        EMBEDDING_INPUT: ("STRING", [1]),
        SCORE_INPUT: ("STRING", [1]),
        TAG_INPUT: ("STRING", [1]),
    },
    outputs={
        "text_output": ("STRING", [-1]),
        "output_ids": ("INT32", [-1, -1]),
        "includes_prompt": ("BOOL", [1]),
        "deferred_error": ("STRING", [1]),
        **_ON_REQUEST,
        "embedding": ("FP32", [-1, -1]),
        "score": ("FP32", [-1]),
    },
)
_ERROR_PREFIX = "Error generating stream: "


class Queueing(Settings):
    """Triton's parameters of these names. Zero is none."""

    subject = "request parameters"
    error = InvalidRequestError

    priority: int = Field(default=0, ge=0, lt=1 << 64)
    timeout: int = Field(default=0, ge=0, lt=1 << 64)  # microseconds


@dataclass(frozen=True)
class BaseCall:
    """What a client asked for."""

    queueing: Queueing
    extra_outputs: frozenset[str]
    # The bytes that it holds for each answer.
    size: int
    # None for any client but the gateway.
    gateway_tag: Tag | None

    @property
    def num_answers(self) -> int:
        return 1

    @property
    def is_bulk(self) -> bool:
        """Whether this is one of several prompts in a call to the gateway."""
        return self.gateway_tag is not None and self.gateway_tag.num_prompts > 1


@dataclass(frozen=True)
class Call(BaseCall):
    """Of a model that generates."""

    prompt: str | list[int]
    params: SamplingParams
    stream: bool
    echo: bool
    images: tuple[bytes, ...] = ()  # in base64

    @property
    def num_answers(self) -> int:
        return self.params.n

    @property
    def in_tokens(self) -> bool:
        return isinstance(self.prompt, list)


def complete_config(config: Any) -> None:
    _INTERFACE.complete(config)
    if is_decoupled(config.as_dict()):
        config.set_model_transaction_policy({"decoupled": True})


def is_decoupled(config: dict[str, Any]) -> bool:
    """An engine is, unless its config.pbtxt says otherwise."""
    return bool(config.get("model_transaction_policy", {}).get("decoupled", True))


def read_call(inputs: Inputs, limits: RequestLimits) -> Call:
    if EMBEDDING_INPUT in inputs or SCORE_INPUT in inputs:
        raise cannot_pool()
    if ("text_input" in inputs) == ("input_ids" in inputs):
        raise InvalidRequestError("give the prompt as one of the inputs 'text_input' and 'input_ids'")
    prompt = _token_ids(inputs, limits) if "input_ids" in inputs else inputs.prompt("text_input", limits)
    gateway_tag = read_tag(inputs)
    stream = inputs.get("stream", False)
    echo = not inputs.get("exclude_input_in_output", stream)
    if stream and echo:
        # Clients of the vLLM backend compare this text exactly.
        raise InvalidRequestError("When streaming, `exclude_input_in_output` = False is not allowed.")
    extra_outputs = frozenset(name for name in _ON_REQUEST if inputs.get(f"return_{name}"))
    keys = inputs.parameters(limits)
    queueing = take_queueing(keys)
    params = SamplingParams.model_validate(keys, context=limits)
    if params.prompt_logprobs is not None:
        # Clients of the vLLM backend know no flag for this output, and it must not be dropped silently.
        extra_outputs |= {"prompt_logprobs"}
    size = inputs.parameter_bytes() + (
        len(prompt) * ID_BYTES if isinstance(prompt, list) else len(prompt.encode())
    )
    images = tuple(inputs.arrays["image"].flat) if "image" in inputs else ()
    size += sum(map(len, images))
    return Call(queueing, extra_outputs, size, gateway_tag, prompt, params, stream, echo, images)


def refuse_images(inputs: Inputs) -> None:
    if "image" in inputs:
        raise cannot_see("it embeds or scores texts")


def read_tag(inputs: Inputs) -> Tag | None:
    return Tag.read(inputs.text(TAG_INPUT)) if TAG_INPUT in inputs else None


def take_queueing(parameters: dict[str, Any]) -> Queueing:
    """Removes its keys from the parameters."""
    return Queueing.model_validate({key: parameters.pop(key) for key in QUEUEING_KEYS if key in parameters})


def _token_ids(inputs: Inputs, limits: RequestLimits) -> list[int]:
    array = inputs.arrays["input_ids"]
    limits.check("max_prompt_bytes", array.nbytes, "the prompt is too long: its ids have {} bytes")
    return list(array.tolist())


def output_response(
    call: Call,
    outputs: list[Completion],
    logprobs: list[str],
    prompt_logprobs: str,
    cancel_handle: str,
    error: NpuError | None,
) -> Any:
    """`logprobs` has those of each output. They and `prompt_logprobs` are JSON."""
    before = call.prompt if call.echo and isinstance(call.prompt, str) else ""
    arrays = {"text_output": strings(*(before + each.text for each in outputs))}
    if isinstance(call.prompt, list):
        arrays["output_ids"] = _padded([call.prompt * call.echo + each.token_ids for each in outputs])
        arrays["includes_prompt"] = np.array([call.echo])
    wanted = call.extra_outputs
    if "finish_reason" in wanted:
        arrays["finish_reason"] = strings(*(str(each.finish_reason) for each in outputs))
    if "cumulative_logprob" in wanted:
        # None becomes NaN.
        arrays["cumulative_logprob"] = np.array([each.cumulative_logprob for each in outputs], np.float32)
    if "logprobs" in wanted:
        arrays["logprobs"] = strings(*logprobs)
    if "prompt_logprobs" in wanted:
        arrays["prompt_logprobs"] = strings(prompt_logprobs)
    if "num_input_tokens" in wanted:
        arrays["num_input_tokens"] = np.array([outputs[0].num_prompt_tokens], np.uint32)
    if "num_output_tokens" in wanted:
        arrays["num_output_tokens"] = np.array([len(each.token_ids) for each in outputs], np.uint32)
    if "num_cached_tokens" in wanted:
        # An answer that has no token yet does not know the count.
        arrays["num_cached_tokens"] = np.array([max(each.num_cached_tokens for each in outputs)], np.uint32)
    if "stop_reason" in wanted:
        arrays["stop_reason"] = strings(*(each.stop_reason or "" for each in outputs))
    if "cancel_handle" in wanted:
        arrays["cancel_handle"] = strings(cancel_handle)
        arrays["deferred_error"] = strings(f"{_ERROR_PREFIX}{error}" if error else "")
    return response_of(arrays)


def error_response(error: NpuError, names_code: bool) -> Any:
    prefix = "" if isinstance(error, CancelledError) else _ERROR_PREFIX
    return failure_of(error, f"[{error.code}] {prefix}" if names_code else prefix)


def _padded(rows: list[list[int]]) -> NDArray[np.int32]:
    width = max(1, *map(len, rows))
    return np.array([row + [NO_ID] * (width - len(row)) for row in rows], np.int32)
