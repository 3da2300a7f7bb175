"""The gateway's calls to Triton.

A call has a gRPC stream of its own, since Triton frees an unloaded model only once its streams have closed.
No stream is ever cancelled: if that happens just as a request ends, Triton 24.10 never frees the model. The
backend is told through a cancel handle instead, and the stream is read to its end.
"""

import asyncio
import json
import re
import secrets
import struct
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from npu_runtime.errors import InvalidRequestError, NpuError, UnavailableError, UnsupportedRequestError
from npu_runtime.gateway.job import Job
from npu_runtime.triton import cancellation
from npu_runtime.triton.updates import CALL_INPUT, Acceptance, Update

_ERRORS = {kind.code: kind for kind in (InvalidRequestError, UnsupportedRequestError, UnavailableError)}
_CODED_MESSAGE = re.compile(r"\[(\w+)\] (?:Error generating stream: )?(.*)", re.DOTALL)
_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Triton may be started again, and is then to be used at once.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
_STRING_LENGTH = struct.Struct("<I")
# How many of a call's answers Triton has at once. A call takes fewer seats while other clients use the
# engine.
_WINDOW_ALONE = 256
_WINDOW_SHARED = 16
# A datagram is lost if the backend's inbox is full.
_CANCEL_AGAIN_SECONDS = 0.2
# Merged responses with logprobs can take long to convert, so other streams get a turn this often.
_TURN_SECONDS = 0.002
_METRICS_SECONDS = 5

Headers = Sequence[tuple[str, str]]


class Upstream:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL)
        self._stream_infer = self._channel.stream_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            service_pb2.ModelInferRequest.SerializeToString,
            service_pb2.ModelStreamInferResponse.FromString,
        )
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, call: "Call", headers: Headers) -> None:
        task = asyncio.create_task(call.run(self._stream_infer, headers))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await self._channel.close()


class Call:
    """Runs a job. `on_update` gets a prompt's number. `on_end` comes once, unless the call is cancelled."""

    def __init__(
        self,
        job: Job,
        request_id: str,
        on_update: Callable[[int, Update], None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        self._job = job
        self._request_id = request_id
        self._on_update = on_update
        self._on_end = on_end
        self._secret = secrets.token_hex(16)
        self._cancel_handles: set[str] = set()
        self._unfinished = len(job.prompts) * job.answers_per_prompt
        self._open_answers = 0
        self._unaccepted: set[int] = set()
        self._window = _WINDOW_SHARED
        self._may_send = asyncio.Event()
        self._has_ended = False
        self._is_closed = False

    def cancel(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._may_send.set()
            self._send_cancellations()

    async def run(self, stream_infer: Any, headers: Headers) -> None:
        responses = stream_infer(self._requests(), metadata=headers)
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                try:
                    await self._take(response)
                except Exception as error:
                    self._fail(error)
            self._fail(UnavailableError("Triton ended the stream before the answer was complete"))
        except grpc.aio.AioRpcError as cause:
            self._fail(UnavailableError(f"Triton does not answer: {cause.details()}"))
        finally:
            self._is_closed = True

    async def _requests(self) -> AsyncIterator[Any]:
        """Each prompt waits until the one before is accepted, so the backend never reads many at once."""
        count = self._job.answers_per_prompt
        for number in range(len(self._job.prompts)):
            while not self._has_ended and (self._unaccepted or self._open_answers >= self._window):
                self._may_send.clear()
                await self._may_send.wait()
            if self._has_ended:
                return
            self._unaccepted.add(number)
            self._open_answers += count
            yield self._request(number)

    def _request(self, number: int) -> Any:
        job = self._job
        prompt = job.prompts[number]
        request = service_pb2.ModelInferRequest(model_name=job.engine, id=f"{self._request_id}/{number}")
        for name, datatype, length, content in (
            ("input_ids", "INT32", len(prompt), prompt.tobytes()),
            ("sampling_parameters", "BYTES", 1, _string_tensor(job.sampling_parameters)),
            (CALL_INPUT, "BYTES", 1, _string_tensor(self._secret.encode())),
            ("return_error_code", "BOOL", 1, b"\1"),
        ):
            request.inputs.add(name=name, datatype=datatype, shape=[length])
            request.raw_input_contents.append(content)
        return request

    async def _take(self, response: Any) -> None:
        if response.error_message:
            raise _error_of(response.error_message)
        answer = response.infer_response
        if not answer.raw_output_contents:
            return
        number = int(answer.id.rpartition("/")[2])
        lines = answer.raw_output_contents[0][_STRING_LENGTH.size :].split(b"\n")
        if number in self._unaccepted:
            self._accept(number, Acceptance(*json.loads(lines.pop(0))))
        turn_ends = time.monotonic() + _TURN_SECONDS
        for line in lines:
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_SECONDS
            if not self._has_ended:
                self._update(number, Update(*json.loads(line)))

    def _accept(self, number: int, acceptance: Acceptance) -> None:
        self._unaccepted.remove(number)
        self._cancel_handles.add(acceptance.cancel_handle)
        self._window = _WINDOW_ALONE if acceptance.is_alone else _WINDOW_SHARED
        self._may_send.set()
        if self._has_ended:
            cancellation.cancel(acceptance.cancel_handle)

    def _update(self, number: int, update: Update) -> None:
        self._on_update(number, update)
        if not update.finish_reason:
            return
        self._unfinished -= 1
        self._open_answers -= 1
        self._may_send.set()
        if not self._unfinished:
            self._on_end(None)
            self._has_ended = True

    def _fail(self, error: Exception) -> None:
        if not self._has_ended:
            self.cancel()
            self._on_end(error)

    def _send_cancellations(self) -> None:
        if not self._is_closed:
            for handle in self._cancel_handles:
                cancellation.cancel(handle)
            asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, self._send_cancellations)


async def read_metrics(address: Path) -> bytes:
    """Asks in HTTP/1.0, so that the page comes in one piece and ends with the connection."""
    try:
        reader, writer = await asyncio.open_unix_connection(address)
        with closing(writer):
            writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
            response = await asyncio.wait_for(reader.read(), _METRICS_SECONDS)
    except (OSError, asyncio.TimeoutError):
        raise UnavailableError("Triton does not answer") from None
    return response.partition(b"\r\n\r\n")[2]


def _string_tensor(text: bytes) -> bytes:
    return _STRING_LENGTH.pack(len(text)) + text


def _error_of(message: str) -> NpuError:
    """The backend's messages start with their code. Any other is Triton's, about a model that is gone."""
    coded = _CODED_MESSAGE.match(message)
    return _ERRORS.get(coded[1], NpuError)(coded[2]) if coded else UnavailableError(message)
