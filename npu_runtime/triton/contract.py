"""The tensors of Triton's vLLM backend, and a few more for ensembles. docs/requests.md describes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from npu_runtime.engine.completion import Completion
from npu_runtime.errors import CancelledError, InvalidRequestError, NpuError, UnsupportedRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton.tensors import QUEUEING_KEYS, Inputs, Interface, failure_of, response_of, strings
from npu_runtime.triton.updates import TAG_INPUT, Tag
from npu_runtime.validation import Settings

NO_ID = -1
ID_BYTES = 4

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
        **{f"return_{name}": ("BOOL", [1]) for name in (*_ON_REQUEST, "error_code")},
        "embedding_request": ("STRING", [1]),
        TAG_INPUT: ("STRING", [1]),
    },
    outputs={
        "text_output": ("STRING", [-1]),
        "output_ids": ("INT32", [-1, -1]),
        "includes_prompt": ("BOOL", [1]),
        "deferred_error": ("STRING", [1]),
        **_ON_REQUEST,
    },
)
_UNSUPPORTED_INPUTS = {"image": "images", "embedding_request": "embeddings"}
_ERROR_PREFIX = "Error generating stream: "


class Queueing(Settings):
    """Triton's parameters of these names. Zero is none."""

    subject = "request parameters"
    error = InvalidRequestError

    priority: int = Field(default=0, ge=0, lt=1 << 64)
    timeout: int = Field(default=0, ge=0, lt=1 << 64)  # microseconds


@dataclass(frozen=True)
class Call:
    """What a client asked for."""

    prompt: str | list[int]
    params: SamplingParams
    queueing: Queueing
    stream: bool
    echo: bool
    extra_outputs: frozenset[str]
    # The bytes of its parameters, and of its prompt for each answer.
    size: int
    # None for any client but the gateway.
    gateway_tag: Tag | None

    @property
    def in_tokens(self) -> bool:
        return isinstance(self.prompt, list)

    @property
    def is_bulk(self) -> bool:
        """Whether this is one of several prompts in a call to the gateway."""
        return self.gateway_tag is not None and self.gateway_tag.num_prompts > 1


def complete_config(config: Any) -> None:
    _INTERFACE.complete(config)
    config.set_model_transaction_policy({"decoupled": True})


def read_call(inputs: Inputs, limits: RequestLimits) -> Call:
    for name, feature in _UNSUPPORTED_INPUTS.items():
        if name in inputs:
            raise UnsupportedRequestError(f"{feature} are not supported, so leave out the input {name!r}")
    if ("text_input" in inputs) == ("input_ids" in inputs):
        raise InvalidRequestError("give the prompt as one of the inputs 'text_input' and 'input_ids'")
    prompt = _token_ids(inputs, limits) if "input_ids" in inputs else inputs.prompt("text_input", limits)
    gateway_tag = Tag.read(inputs.text(TAG_INPUT)) if TAG_INPUT in inputs else None
    stream = inputs.get("stream", False)
    echo = not inputs.get("exclude_input_in_output", stream)
    if stream and echo:
        # Clients of the vLLM backend compare this text exactly.
        raise InvalidRequestError("When streaming, `exclude_input_in_output` = False is not allowed.")
    extra_outputs = frozenset(name for name in _ON_REQUEST if inputs.get(f"return_{name}"))
    keys = inputs.parameters(limits)
    queueing = Queueing.model_validate({key: keys.pop(key) for key in QUEUEING_KEYS if key in keys})
    params = SamplingParams.model_validate(keys, context=limits)
    if params.prompt_logprobs is not None:
        # Clients of the vLLM backend know no flag for this output, and it must not be dropped silently.
        extra_outputs |= {"prompt_logprobs"}
    size = inputs.parameter_bytes() + (
        len(prompt) * ID_BYTES if isinstance(prompt, list) else len(prompt.encode())
    )
    return Call(prompt, params, queueing, stream, echo, extra_outputs, size, gateway_tag)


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
