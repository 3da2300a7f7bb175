"""One job on its way through Triton.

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
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from npu_runtime.errors import InvalidRequestError, NpuError, UnavailableError, UnsupportedRequestError
from npu_runtime.gateway.job import Job
from npu_runtime.triton import cancellation
from npu_runtime.triton.updates import SECRET_LENGTH, TAG_INPUT, Acceptance, Tag, Update

_ERRORS = {kind.code: kind for kind in (InvalidRequestError, UnsupportedRequestError, UnavailableError)}
_CODED_MESSAGE = re.compile(r"\[(\w+)\] (?:Error generating stream: )?(.*)", re.DOTALL)
_STRING_LENGTH = struct.Struct("<I")
# How many of a call's answers Triton has at once. A call takes fewer seats while other clients use the
# engine.
_WINDOW_ALONE = 256
_WINDOW_SHARED = 16
# A cancellation is repeated this often, since its datagram is lost if the backend's inbox is full.
_CANCEL_AGAIN_SECONDS = 0.2
# Lines with logprobs take long to convert, so other streams get a turn this often.
_TURN_SECONDS = 0.002

Headers = Sequence[tuple[str, str]]


class Call:
    """`on_update` gets a prompt's number. `on_end` comes once, unless the call is cancelled."""

    def __init__(
        self,
        job: Job,
        request_id: str,
        on_update: Callable[[int, Update], None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        self.secret = secrets.token_hex(SECRET_LENGTH // 2)
        # The size of the lines that wait to be read.
        self.unread_bytes = 0
        self._job = job
        self._request_id = request_id
        self._on_update = on_update
        self._on_end = on_end
        self._unread: deque[bytes] = deque()
        self._is_read_scheduled = False
        self._cancel_handles: set[str] = set()
        self._unfinished = len(job.prompts) * job.answers_per_prompt
        self._open_answers = 0
        self._unaccepted: set[int] = set()
        self._window = _WINDOW_SHARED
        self._may_send = asyncio.Event()
        self._ended = asyncio.Event()
        self._is_closed = False

    async def run(self, stream_infer: Any, headers: Headers) -> None:
        """Returns once the call has ended and its stream has closed."""
        responses = stream_infer(self._requests(), metadata=headers)
        num_completed = 0
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                if response.error_message:
                    self._fail(_error_of(response.error_message))
                else:
                    num_completed += 1
            if num_completed < len(self._job.prompts):
                self._fail(UnavailableError("Triton ended the stream before the answer was complete"))
        except grpc.aio.AioRpcError as cause:
            self._fail(UnavailableError(f"Triton does not answer: {cause.details()}"))
        finally:
            self._is_closed = True
        # The backend writes a request's last line before its final flag, but that line may still be unread.
        await self._ended.wait()

    def take(self, line: bytes) -> None:
        self._unread.append(line)
        self.unread_bytes += len(line)
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            asyncio.get_running_loop().call_soon(self._read_lines)

    def cancel(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self._may_send.set()
            self._send_cancellations()

    async def _requests(self) -> AsyncIterator[Any]:
        """Each prompt waits until the one before is accepted, so the backend never reads many at once."""
        for number in range(len(self._job.prompts)):
            while not self._ended.is_set() and (self._unaccepted or self._open_answers >= self._window):
                self._may_send.clear()
                await self._may_send.wait()
            if self._ended.is_set():
                return
            self._unaccepted.add(number)
            self._open_answers += self._job.answers_per_prompt
            yield self._request(number)

    def _request(self, number: int) -> Any:
        job = self._job
        prompt = job.prompts[number]
        tag = Tag(self.secret, number, len(job.prompts))
        request = service_pb2.ModelInferRequest(model_name=job.engine, id=f"{self._request_id}/{number}")
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, datatype, length, content in (
            ("input_ids", "INT32", len(prompt), prompt.tobytes()),
            ("sampling_parameters", "BYTES", 1, _string_tensor(job.sampling_parameters)),
            (TAG_INPUT, "BYTES", 1, _string_tensor(str(tag).encode())),
            # If this is false, the backend refuses a prompt with too many logprobs before its prefill.
            ("stream", "BOOL", 1, bytes([job.writer.streams])),
            ("return_error_code", "BOOL", 1, bytes([True])),
        ):
            request.inputs.add(name=name, datatype=datatype, shape=[length])
            request.raw_input_contents.append(content)
        return request

    def _read_lines(self) -> None:
        turn_ends = time.monotonic() + _TURN_SECONDS
        while self._unread:
            if time.monotonic() > turn_ends:
                asyncio.get_running_loop().call_soon(self._read_lines)
                return
            line = self._unread.popleft()
            self.unread_bytes -= len(line)
            try:
                self._read_line(line)
            except Exception as error:
                self._fail(error)
        self._is_read_scheduled = False

    def _read_line(self, line: bytes) -> None:
        tag, _, message = line.decode().partition(" ")
        number = Tag.read(tag).prompt
        if number in self._unaccepted:
            self._accept(number, Acceptance(*json.loads(message)))
        elif not self._ended.is_set():
            self._update(number, Update(*json.loads(message)))

    def _accept(self, number: int, acceptance: Acceptance) -> None:
        self._unaccepted.remove(number)
        self._cancel_handles.add(acceptance.cancel_handle)
        self._window = _WINDOW_ALONE if acceptance.is_alone else _WINDOW_SHARED
        self._may_send.set()
        if self._ended.is_set():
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
            self._ended.set()

    def _fail(self, error: Exception) -> None:
        if not self._ended.is_set():
            self.cancel()
            self._on_end(error)

    def _send_cancellations(self) -> None:
        if not self._is_closed:
            for handle in self._cancel_handles:
                cancellation.cancel(handle)
            asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, self._send_cancellations)


def _string_tensor(text: bytes) -> bytes:
    return _STRING_LENGTH.pack(len(text)) + text


def _error_of(message: str) -> NpuError:
    """The backend's messages start with their code. Any other is Triton's, about a model that is gone."""
    coded = _CODED_MESSAGE.match(message)
    return _ERRORS.get(coded[1], NpuError)(coded[2]) if coded else UnavailableError(message)
