"""Carries one job's answer from Triton to the client.

An engine never waits for a client. So each update's bytes go at once into an outbox, which has a limit, and
the request's task sends them as fast as the client reads.
"""

import asyncio
from collections import deque

from npu_runtime.errors import CancelledError, InvalidRequestError
from npu_runtime.gateway.call import Call
from npu_runtime.gateway.failures import Failure, StalledError
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.transport import EVENTS, JSON, HttpRequest
from npu_runtime.gateway.upstream import Upstream
from npu_runtime.triton.updates import Update

# Parts are joined up to this size, since each write is a system call.
_WRITE_BYTES = 256 << 10


class Reply:
    def __init__(self, request: HttpRequest, job: Job) -> None:
        self._request = request
        self._writer = job.writer
        self._limits = job.limits
        self._job_bytes = job.size
        self._call = Call(job, request.id, self._add, self._end)
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._has_news = asyncio.Event()
        self._has_ended = False
        self._error: Exception | None = None

    async def run(self, upstream: Upstream) -> None:
        """Raises what made the request fail. A stream that had begun has then been told already."""
        self._check_memory()
        hang_up = asyncio.create_task(self._watch_connection())
        upstream.start(self._call, self._request.trace_headers())
        try:
            await self._send()
        finally:
            hang_up.cancel()
            self._call.cancel()
        if self._error:
            raise self._error

    async def _send(self) -> None:
        # The status waits for the first token, so that a request that the engine refuses gets its own.
        await self._has_news.wait()
        if self._error and not self._outbox:
            return
        if self._writer.streams:
            await self._request.start(200, EVENTS, None)
        else:
            await self._request.start(200, JSON, self._outbox_bytes)
        while self._outbox or not self._has_ended:
            if self._outbox:
                await self._request.write(self._take(), is_last=False)
            else:
                self._has_news.clear()
                await self._has_news.wait()
        await self._request.write(self._writer.fail(Failure.of(self._error)) if self._error else b"", True)

    def _take(self) -> bytes:
        parts = [self._outbox.popleft()]
        size = len(parts[0])
        while self._outbox and size < _WRITE_BYTES:
            parts.append(self._outbox.popleft())
            size += len(parts[-1])
        self._outbox_bytes -= size
        return b"".join(parts)

    def _put(self, part: bytes) -> None:
        if part:
            self._outbox.append(part)
            self._outbox_bytes += len(part)
            self._has_news.set()

    def _add(self, prompt: int, update: Update) -> None:
        self._put(self._writer.add(prompt, update))
        self._check_memory()

    def _check_memory(self) -> None:
        limits = self._limits
        if self._writer.held_bytes > limits.max_logprob_bytes:
            raise InvalidRequestError(f"stream this many logprobs; {limits.describe('max_logprob_bytes')}")
        unsent_bytes = self._outbox_bytes + self._call.unread_bytes
        if unsent_bytes > limits.max_unsent_bytes:
            self._discard()
            raise StalledError(f"the client reads too slowly; {limits.describe('max_unsent_bytes')}")
        self._request.holding.resize(self._job_bytes + self._writer.held_bytes + unsent_bytes, limits)

    def _end(self, error: Exception | None) -> None:
        if error is None:
            for part in self._writer.end():
                self._put(part)
        self._error = error
        self._has_ended = True
        self._has_news.set()

    def _discard(self) -> None:
        self._outbox.clear()
        self._outbox_bytes = 0

    async def _watch_connection(self) -> None:
        await self._request.wait_for_hang_up()
        self._discard()
        if not self._has_ended:
            self._call.cancel()
            self._end(CancelledError())
