"""Carries out HTTP's load and unload calls over gRPC.

Triton runs an HTTP call on the thread that also serves most other HTTP connections, and a load takes
minutes. It gives each such gRPC call a thread of its own.
"""

import base64
from http import HTTPStatus
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from npu_runtime.errors import InvalidRequestError
from npu_runtime.triton.endpoints import Endpoints
from npu_runtime.triton.guard.limits import RefusedError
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


def control_model(endpoints: Endpoints, action: str, model: str, body: bytes) -> None:
    """Blocks until Triton has carried out the action, which is "load" or "unload"."""
    try:
        parameters = _parameters_of(body)
        request = _load_request(model, parameters) if action == "load" else _unload_request(model, parameters)
    except (InvalidRequestError, ValueError) as cause:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"cannot {action} the model: {cause}") from None
    with grpc.insecure_channel(endpoints.triton_address("grpc"), _CHANNEL_OPTIONS) as channel:
        triton = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        call = triton.RepositoryModelLoad if action == "load" else triton.RepositoryModelUnload
        try:
            call(request, metadata=endpoints.flags.model_control_metadata)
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
