"""The calls that the guard itself makes to Triton's gRPC service. Each runs on a worker thread."""

import asyncio
import base64
import contextlib
from http import HTTPStatus
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from npu_runtime.errors import InvalidRequestError
from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.guard.limits import RefusedError
from npu_runtime.validation import parse_json_object

# As Triton's HTTP server gives them. Every other code is 400.
_STATUSES = {
    grpc.StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
}
# The cause of a failed load comes as metadata, and may hold a long traceback.
_CHANNEL_OPTIONS = [("grpc.max_metadata_size", 16 << 20)]


async def control_model(endpoints: Endpoints, action: str, model: str, body: bytes) -> None:
    """Carries out HTTP's "load" or "unload".

    Triton runs an HTTP call on the thread that also serves most other HTTP connections, and a load takes
    minutes. It gives each such gRPC call a thread of its own.
    """
    await asyncio.to_thread(_control_model, endpoints, action, model, body)


async def check_classification(endpoints: Endpoints, model: str) -> None:
    """Triton divides by zero when it is asked for the top classes of an output of strings."""
    if "BYTES" in await asyncio.to_thread(_output_datatypes, endpoints, model):
        raise RefusedError(
            HTTPStatus.BAD_REQUEST, f"model {model!r} has outputs of BYTES, so it takes no 'classification'"
        )


async def is_loaded(endpoints: Endpoints, model: str) -> bool:
    request = service_pb2.ModelReadyRequest(name=model)
    return bool((await asyncio.to_thread(_call, endpoints, "ModelReady", request, "health")).ready)


async def steps_of(endpoints: Endpoints, model: str) -> set[str]:
    """The models that an ensemble calls, also through other ensembles."""
    return await asyncio.to_thread(_steps_of, endpoints, model)


def _steps_of(endpoints: Endpoints, model: str) -> set[str]:
    steps: set[str] = set()
    # Triton knows nothing of a model that is not loaded, and itself calls that one not ready.
    with contextlib.suppress(RefusedError):
        request = service_pb2.ModelConfigRequest(name=model)
        config = _call(endpoints, "ModelConfig", request, "model-config").config
        steps = {step.model_name for step in config.ensemble_scheduling.step}
    return steps.union(*(_steps_of(endpoints, step) for step in steps))


def _output_datatypes(endpoints: Endpoints, model: str) -> list[str]:
    request = service_pb2.ModelMetadataRequest(name=model)
    return [output.datatype for output in _call(endpoints, "ModelMetadata", request, "metadata").outputs]


def _control_model(endpoints: Endpoints, action: str, model: str, body: bytes) -> None:
    try:
        parameters = _parameters_of(body)
        request = _load_request(model, parameters) if action == "load" else _unload_request(model, parameters)
    except (InvalidRequestError, ValueError) as cause:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"cannot {action} the model: {cause}") from None
    method = "RepositoryModelLoad" if action == "load" else "RepositoryModelUnload"
    _call(endpoints, method, request, "model-repository")


def _call(endpoints: Endpoints, method: str, request: Any, protocol: str) -> Any:
    with grpc.insecure_channel(endpoints.triton_address("grpc"), _CHANNEL_OPTIONS) as channel:
        call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
        try:
            return call(request, metadata=endpoints.flags.grpc_keys.get(protocol))
        except grpc.RpcError as error:
            raise RefusedError(_STATUSES.get(error.code(), HTTPStatus.BAD_REQUEST), error.details()) from None


def _parameters_of(body: bytes) -> dict[str, Any]:
    fields = parse_json_object(body, "the body", InvalidRequestError) if body else {}
    parameters = fields.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InvalidRequestError("'parameters' must be an object")
    return parameters


def _load_request(model: str, parameters: dict[str, Any]) -> Any:
    request = service_pb2.RepositoryModelLoadRequest(model_name=model)
    for name, value in parameters.items():
        if not isinstance(value, str):
            raise InvalidRequestError(f"the parameter {name!r} must be a string")
        if name == "config":
            request.parameters[name].string_param = value
        elif name.startswith("file:"):
            request.parameters[name].bytes_param = base64.b64decode(value)
        else:
            raise InvalidRequestError(f"the parameter {name!r} is neither 'config' nor 'file:' with a path")
    return request


def _unload_request(model: str, parameters: dict[str, Any]) -> Any:
    unload_dependents = parameters.get("unload_dependents", False)
    if not isinstance(unload_dependents, bool):
        raise InvalidRequestError("the parameter 'unload_dependents' must be true or false")
    request = service_pb2.RepositoryModelUnloadRequest(model_name=model)
    request.parameters["unload_dependents"].bool_param = unload_dependents
    return request
