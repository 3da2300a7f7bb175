"""Declaring, reading and writing Triton's tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from npu_runtime.errors import InvalidRequestError, NpuError
from npu_runtime.request_limits import RequestLimits

_TRITON_PARAMETERS = {
    "id",
    "headers",
    "binary_data_output",
    "sequence_id",
    "sequence_start",
    "sequence_end",
}

QUEUEING_KEYS = ("priority", "timeout")
# A proxy may add these as request parameters. Dropping one would share a cache, or answer with another model.
_TENANT_KEYS = ("cache_salt", "lora_name")

# By name: the type, and the dimensions.
Declarations = Mapping[str, tuple[str, list[int]]]


class Interface(NamedTuple):
    required: Declarations
    optional: Declarations
    outputs: Declarations

    def complete(self, config: Any) -> None:
        """Adds the tensors that config.pbtxt does not name."""
        declared = config.as_dict()
        inputs, outputs = ({tensor["name"] for tensor in declared[side]} for side in ("input", "output"))
        for name, (kind, dims) in {**self.required, **self.optional}.items():
            if name not in inputs:
                config.add_input(
                    {
                        "name": name,
                        "data_type": f"TYPE_{kind}",
                        "dims": dims,
                        "optional": name in self.optional,
                    }
                )
        for name, (kind, dims) in self.outputs.items():
            if name not in outputs:
                config.add_output({"name": name, "data_type": f"TYPE_{kind}", "dims": dims})
        config.set_max_batch_size(0)


class Inputs:
    """An empty tensor counts as absent."""

    def __init__(self, request: Any) -> None:
        self._request = request
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self.arrays: dict[str, NDArray[Any]] = {name: array for name, array in arrays.items() if array.size}

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def get(self, name: str, default: Any = None) -> Any:
        return self.arrays[name].item(0) if name in self else default

    def text(self, name: str) -> str:
        return "".join(self.texts(name)[:1])

    def prompt(self, name: str, limits: RequestLimits) -> str:
        limits.check("max_prompt_bytes", len(self.get(name, b"")), "the prompt is too long: it has {} bytes")
        return self.text(name)

    def texts(self, name: str) -> list[str]:
        try:
            return [each.decode() for each in self.arrays[name].flat] if name in self else []
        except UnicodeDecodeError as cause:
            raise InvalidRequestError(f"{name!r} is not valid UTF-8 at byte {cause.start}") from None

    def json_object(self, name: str, limits: RequestLimits) -> dict[str, Any]:
        return limits.read_parameters(self.get(name, b"{}"), repr(name))

    def parameter_bytes(self) -> int:
        return len(self.get("sampling_parameters", b"")) + len(self._request.parameters())

    def parameters(self, limits: RequestLimits) -> dict[str, Any]:
        """The tensor `sampling_parameters`, or else Triton's request parameters.

        The request's `QUEUEING_KEYS` and `_TENANT_KEYS` count in both cases.
        """
        try:
            own = limits.read_parameters(self._request.parameters().encode(), "'parameters'")
        except UnicodeDecodeError:
            raise InvalidRequestError("the request parameters are not valid UTF-8") from None
        if timeout := self._request.timeout():
            own["timeout"] = timeout
        if "sampling_parameters" in self:
            return _merge_parameters(own, self.json_object("sampling_parameters", limits))
        return {
            key: value
            for key, value in own.items()
            if not (key.startswith("triton_") or key in _TRITON_PARAMETERS)
        }


def _merge_parameters(from_request: dict[str, Any], from_tensor: dict[str, Any]) -> dict[str, Any]:
    merged = {key: from_request[key] for key in QUEUEING_KEYS if key in from_request} | from_tensor
    for key in _TENANT_KEYS:
        if key not in from_request:
            continue
        if merged.get(key) not in (None, from_request[key]):
            raise InvalidRequestError(
                f"{key!r} has one value in 'sampling_parameters' and another in the request parameters"
            )
        merged[key] = from_request[key]
    return merged


def strings(*texts: str) -> NDArray[Any]:
    return np.array([text.encode() for text in texts], dtype=np.object_)


def response_of(arrays: Mapping[str, NDArray[Any]]) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])


def failure_of(error: NpuError, prefix: str = "") -> Any:
    # A message may quote what a client sent, and Triton takes only valid UTF-8.
    message = f"{prefix}{error}".encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse(
        error=pb_utils.TritonError(message, getattr(pb_utils.TritonError, error.code))
    )
