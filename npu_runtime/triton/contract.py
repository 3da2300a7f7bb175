"""The tensors of Triton's vLLM backend, which this backend shares. docs/requests.md describes them."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from npu_runtime.engine.completion import Completion
from npu_runtime.errors import InvalidRequestError, NpuError, UnavailableError, UnsupportedRequestError
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import parse_json_object

_ON_REQUEST = {
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
}
_OUTPUTS = {"text_output": ("TYPE_STRING", -1), **_ON_REQUEST}
_INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "image": ("TYPE_STRING", -1),
    "stream": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    **{f"return_{name}": ("TYPE_BOOL", 1) for name in _ON_REQUEST},
    "embedding_request": ("TYPE_STRING", 1),
}
_TRITON_PARAMETERS = {
    "id",
    "priority",
    "timeout",
    "headers",
    "binary_data_output",
    "sequence_id",
    "sequence_start",
    "sequence_end",
}
_UNSUPPORTED_INPUTS = {"image": "images", "embedding_request": "embeddings"}

# By name, since Triton fills in pb_utils only after it has imported the backend.
_ERROR_CODES = {
    InvalidRequestError: "INVALID_ARG",
    UnsupportedRequestError: "UNSUPPORTED",
    UnavailableError: "UNAVAILABLE",
}
_ERROR_PREFIX = "Error generating stream: "


@dataclass(frozen=True)
class Call:
    """What a client asked for."""

    prompt: str
    params: SamplingParams
    stream: bool
    echo: bool
    extra_outputs: frozenset[str]


def complete_config(config: Any) -> None:
    """Adds the tensors that config.pbtxt does not name."""
    declared = config.as_dict()
    named = {tensor["name"] for tensor in declared["input"] + declared["output"]}
    for name, (data_type, size) in _INPUTS.items():
        if name not in named:
            config.add_input(
                {"name": name, "data_type": data_type, "dims": [size], "optional": name != "text_input"}
            )
    for name, (data_type, size) in _OUTPUTS.items():
        if name not in named:
            config.add_output({"name": name, "data_type": data_type, "dims": [size]})
    config.set_max_batch_size(0)
    config.set_model_transaction_policy({"decoupled": True})


def read_call(request: Any) -> Call:
    arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    inputs = {name: array.item(0) for name, array in arrays.items() if array.size}
    for name, feature in _UNSUPPORTED_INPUTS.items():
        if name in inputs:
            raise UnsupportedRequestError(f"{feature} are not supported, so leave out the input {name!r}")
    try:
        prompt = inputs.get("text_input", b"").decode()
    except UnicodeDecodeError as cause:
        raise InvalidRequestError(f"'text_input' is not valid UTF-8 at byte {cause.start}") from None
    stream = inputs.get("stream", False)
    echo = not inputs.get("exclude_input_in_output", stream)
    if stream and echo:
        # Clients of the vLLM backend compare this text exactly.
        raise InvalidRequestError("When streaming, `exclude_input_in_output` = False is not allowed.")
    extra_outputs = frozenset(name for name in _ON_REQUEST if inputs.get(f"return_{name}"))
    return Call(prompt, _read_params(request, inputs.get("sampling_parameters")), stream, echo, extra_outputs)


def _read_params(request: Any, tensor: bytes | None) -> SamplingParams:
    if tensor is not None:
        return SamplingParams.model_validate(
            parse_json_object(tensor, "'sampling_parameters'", InvalidRequestError)
        )
    try:
        given = json.loads(request.parameters())
    except UnicodeDecodeError:
        raise InvalidRequestError("the request parameters are not valid UTF-8") from None
    return SamplingParams.model_validate(
        {key: value for key, value in given.items() if not _is_reserved(key)}
    )


def _is_reserved(parameter: str) -> bool:
    return parameter.startswith("triton_") or parameter in _TRITON_PARAMETERS


def output_response(call: Call, output: Completion) -> Any:
    arrays = {"text_output": _string(call.prompt + output.text if call.echo else output.text)}
    wanted = call.extra_outputs
    if "finish_reason" in wanted:
        arrays["finish_reason"] = _string(str(output.finish_reason))
    if "cumulative_logprob" in wanted:
        arrays["cumulative_logprob"] = np.array([output.cumulative_logprob], np.float32)  # None becomes NaN
    if "logprobs" in wanted:
        arrays["logprobs"] = _string(json.dumps(output.logprobs, default=asdict))
    if "num_input_tokens" in wanted:
        arrays["num_input_tokens"] = np.array([output.num_prompt_tokens], np.uint32)
    if "num_output_tokens" in wanted:
        arrays["num_output_tokens"] = np.array([len(output.token_ids)], np.uint32)
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])


def error_response(error: NpuError) -> Any:
    code = getattr(pb_utils.TritonError, _ERROR_CODES.get(type(error), "INTERNAL"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(_ERROR_PREFIX + str(error), code))


def cancelled_response() -> Any:
    error = pb_utils.TritonError("The request was cancelled", pb_utils.TritonError.CANCELLED)
    return pb_utils.InferenceResponse(error=error)


def _string(text: str) -> NDArray[Any]:
    return np.array([text.encode()], dtype=np.object_)
