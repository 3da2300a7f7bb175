"""The processes that prepare requests.

Parsing JSON, rendering a template and loading a tokenizer hold the GIL, which on the event loop would stall
every stream. Large bodies have a process of their own, so that they never delay the small ones.
"""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from npu_runtime.errors import NpuError
from npu_runtime.gateway.job import Downloads, Job, PoolingJob
from npu_runtime.gateway.process import python_command

# A body of this size takes about 50 ms.
_LARGE_BODY_BYTES = 256 << 10
# The first task of a process includes its imports, and perhaps a download of the tokenizer.
_LONGEST_TASK_SECONDS = 120
_LARGE_BODY_NICENESS = 5
_LENGTH = struct.Struct("Q")


class Task(NamedTuple):
    route: str
    request_id: str
    # The size of the body, which follows the task on the connection.
    size: int
    # The images that have been fetched for it, by their URLs.
    fetched: dict[str, bytes] | None = None


class Prepared(NamedTuple):
    # Work for an engine, images to fetch first, or else the JSON of the answer.
    result: Job | PoolingJob | Downloads | bytes
    # Quoted, and fit for a log.
    unknown_keys: list[str]


def frame(answer: Prepared | NpuError) -> bytes:
    pickled = pickle.dumps(answer)
    return _LENGTH.pack(len(pickled)) + pickled


class Preparers:
    def __init__(self, engines: Path) -> None:
        self._for_small = _Preparer(engines, niceness=0)
        # On a CPU, this process would take a core from the engine for seconds.
        self._for_large = _Preparer(engines, niceness=_LARGE_BODY_NICENESS)

    async def start(self) -> None:
        """The imports take seconds, and so run while the model loads. Most servers never get a large body."""
        await self._for_small.start()

    async def prepare(
        self, route: str, request_id: str, body: list[bytes], fetched: dict[str, bytes] | None = None
    ) -> Prepared:
        task = Task(route, request_id, sum(map(len, body)), fetched)
        size = task.size + sum(map(len, (fetched or {}).values()))
        preparer = self._for_large if size > _LARGE_BODY_BYTES else self._for_small
        return await preparer.run(task, body)

    def close(self) -> None:
        self._for_small.close()
        self._for_large.close()


class _Preparer:
    """One process, which is started again if it dies."""

    def __init__(self, engines: Path, niceness: int) -> None:
        self._niceness = niceness
        self._greeting = pickle.dumps(engines)
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            command = python_command("npu_runtime.gateway.preparation", theirs)
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + self._niceness)
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(self._greeting)

    async def run(self, task: Task, body: list[bytes]) -> Prepared:
        async with self._turn:
            if self._process is None or self._process.poll() is not None:
                await self.start()
            try:
                answer = await asyncio.wait_for(self._exchange(task, body), _LONGEST_TASK_SECONDS)
            except (asyncio.TimeoutError, asyncio.IncompleteReadError, ConnectionError):
                self.close()
                raise NpuError("the process that read the request has died, or took minutes") from None
        if isinstance(answer, NpuError):
            raise answer
        return answer

    def close(self) -> None:
        if self._process:
            self._writer.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    async def _exchange(self, task: Task, body: list[bytes]) -> Prepared | NpuError:
        self._writer.write(pickle.dumps(task))
        # The pieces leave the list, which the caller still holds while the answer runs.
        body.reverse()
        while body:
            self._writer.write(body.pop())
            await self._writer.drain()
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        answer: Prepared | NpuError = pickle.loads(await self._reader.readexactly(length))
        return answer
