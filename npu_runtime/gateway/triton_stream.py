"""What all the gateway's calls into Triton share.

A call has a gRPC stream of its own, since Triton frees an unloaded model only once its streams have closed.
No stream is ever cancelled: if that happens just as a request ends, Triton 24.10 never frees the model. The
backend is told through a cancel handle instead, and the stream is read to its end.
"""

import asyncio
import re
import secrets
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from npu_runtime.errors import InvalidRequestError, NpuError, UnavailableError, UnsupportedRequestError
from npu_runtime.triton import cancellation
from npu_runtime.triton.updates import SECRET_LENGTH, TAG_INPUT, Tag

_ERRORS = {kind.code: kind for kind in (InvalidRequestError, UnsupportedRequestError, UnavailableError)}
_CODED_MESSAGE = re.compile(r"\[(\w+)\] (?:Error generating stream: )?(.*)", re.DOTALL)
_STRING_LENGTH = struct.Struct("<I")
# A cancellation is repeated this often, since its datagram is lost if the backend's inbox is full.
_CANCEL_AGAIN_SECONDS = 0.2

Headers = Sequence[tuple[str, str]]
# Its name, type, length and content.
Tensor = tuple[str, str, int, bytes]


class StreamCall(ABC):
    def __init__(self, engine: str, request_id: str) -> None:
        self.secret = secrets.token_hex(SECRET_LENGTH // 2)
        self._engine = engine
        self._request_id = request_id
        self._cancel_handles: set[str] = set()
        self._is_cancelled = False
        # `run` sets this once the stream has closed.
        self._is_closed = False

    @abstractmethod
    async def run(self, stream_infer: Any, headers: Headers) -> None: ...

    @abstractmethod
    def take(self, line: bytes) -> None:
        """Gets each line that an engine sends for this call."""

    def _infer_request(self, number: int, count: int, tensors: Sequence[Tensor]) -> Any:
        """One of the call's `count` requests."""
        tag = str(Tag(self.secret, number, count)).encode()
        request = service_pb2.ModelInferRequest(model_name=self._engine, id=f"{self._request_id}/{number}")
        own = [(TAG_INPUT, "BYTES", 1, string_tensor(tag)), flag("return_error_code")]
        for name, datatype, length, content in (*tensors, *own):
            request.inputs.add(name=name, datatype=datatype, shape=[length])
            request.raw_input_contents.append(content)
        return request

    def _add_cancel_handle(self, handle: str) -> None:
        self._cancel_handles.add(handle)
        if self._is_cancelled:
            cancellation.cancel(handle)

    def _send_cancellations(self) -> None:
        self._is_cancelled = True
        if not self._is_closed:
            for handle in self._cancel_handles:
                cancellation.cancel(handle)
            asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, self._send_cancellations)


def flag(name: str) -> Tensor:
    return name, "BOOL", 1, bytes([True])


def string_tensor(text: bytes) -> bytes:
    return _STRING_LENGTH.pack(len(text)) + text


def error_of(message: str) -> NpuError:
    """The backend's messages start with their code. Any other is Triton's, about a model that is gone."""
    coded = _CODED_MESSAGE.match(message)
    return _ERRORS.get(coded[1], NpuError)(coded[2]) if coded else UnavailableError(message)


def unanswered(cause: grpc.aio.AioRpcError) -> UnavailableError:
    return UnavailableError(f"Triton does not answer: {cause.details()}")
