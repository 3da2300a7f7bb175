"""One job of generating on its way through Triton."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from npu_runtime.errors import UnavailableError
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.triton_stream import Headers, StreamCall, error_of, string_tensor, unanswered
from npu_runtime.triton.updates import Acceptance, Tag, Update

# How many of a call's answers Triton has at once. A call takes fewer seats while other clients use the
# engine.
_WINDOW_ALONE = 256
_WINDOW_SHARED = 16
# Lines with logprobs take long to convert, so other streams get a turn this often.
_TURN_SECONDS = 0.002


class Call(StreamCall):
    """`on_update` gets a prompt's number. `on_end` comes once, unless the call is cancelled."""

    def __init__(
        self,
        job: Job,
        request_id: str,
        on_update: Callable[[int, Update], None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        super().__init__(job.engine, request_id)
        # The size of the lines that wait to be read.
        self.unread_bytes = 0
        self._job = job
        self._on_update = on_update
        self._on_end = on_end
        self._unread: deque[bytes] = deque()
        self._is_read_scheduled = False
        self._unfinished = len(job.prompts) * job.answers_per_prompt
        self._open_answers = 0
        self._unaccepted: set[int] = set()
        self._window = _WINDOW_SHARED
        self._may_send = asyncio.Event()
        self._ended = asyncio.Event()

    async def run(self, stream_infer: Any, headers: Headers) -> None:
        """Returns once the call has ended and its stream has closed."""
        responses = stream_infer(self._requests(), metadata=headers)
        num_completed = 0
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                if response.error_message:
                    self._fail(error_of(response.error_message))
                else:
                    num_completed += 1
            if num_completed < len(self._job.prompts):
                self._fail(UnavailableError("Triton ended the stream before the answer was complete"))
        except grpc.aio.AioRpcError as cause:
            self._fail(unanswered(cause))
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
        tensors = [
            ("input_ids", "INT32", len(prompt), prompt.tobytes()),
            ("sampling_parameters", "BYTES", 1, string_tensor(job.sampling_parameters)),
            # If this is false, the backend refuses a prompt with too many logprobs before its prefill.
            ("stream", "BOOL", 1, bytes([job.writer.streams])),
        ]
        if job.images:
            tensors.append(("image", "BYTES", len(job.images), b"".join(map(string_tensor, job.images))))
        request = self._infer_request(number, len(job.prompts), tensors)
        request.parameters["triton_enable_empty_final_response"].bool_param = True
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
        self._add_cancel_handle(acceptance.cancel_handle)
        self._window = _WINDOW_ALONE if acceptance.is_alone else _WINDOW_SHARED
        self._may_send.set()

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
