"""Takes one job of embedding or scoring through Triton, and its answer to the client."""

import asyncio
import json
from typing import Any

import grpc
import numpy as np

from npu_runtime.errors import CancelledError, NpuError, UnavailableError
from npu_runtime.gateway.answers.pooling import Outputs
from npu_runtime.gateway.job import PoolingJob
from npu_runtime.gateway.transport import JSON, HttpRequest
from npu_runtime.gateway.triton_stream import Headers, StreamCall, error_of, flag, string_tensor, unanswered
from npu_runtime.gateway.upstream import Upstream
from npu_runtime.triton.updates import Acceptance

_FLAGS = (flag("return_embedding"), flag("return_num_input_tokens"))


class PoolingCall(StreamCall):
    def __init__(self, job: PoolingJob, request_id: str) -> None:
        super().__init__(job.engine, request_id)
        self.result: asyncio.Future[Outputs | NpuError] = asyncio.get_running_loop().create_future()
        self._job = job

    async def run(self, stream_infer: Any, headers: Headers) -> None:
        content = (self._job.input_name, "BYTES", 1, string_tensor(self._job.content))
        responses = stream_infer(iter([self._infer_request(0, 1, [content, *_FLAGS])]), metadata=headers)
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                if response.error_message:
                    self._end(error_of(response.error_message))
                elif response.infer_response.outputs:
                    self._end(_outputs_of(response.infer_response))
        except grpc.aio.AioRpcError as cause:
            self._end(unanswered(cause))
        finally:
            self._is_closed = True
            self._end(UnavailableError("Triton ended the stream without an answer"))

    def take(self, line: bytes) -> None:
        """The engine sends one line, when it has accepted the request."""
        self._add_cancel_handle(Acceptance(*json.loads(line.partition(b" ")[2])).cancel_handle)

    def cancel(self) -> None:
        if not self.result.done():
            self._end(CancelledError())
            self._send_cancellations()

    def _end(self, result: Outputs | NpuError) -> None:
        if not self.result.done():
            self.result.set_result(result)


def _outputs_of(response: Any) -> Outputs:
    contents = zip(response.outputs, response.raw_output_contents, strict=True)
    tensors = {output.name: (output.shape, content) for output, content in contents}
    shape, values = tensors.get("score") or tensors["embedding"]
    tokens = int.from_bytes(tensors["num_input_tokens"][1], "little")
    return Outputs(np.frombuffer(values, np.float32).reshape(tuple(shape)), tokens)


async def reply_to_pooling(request: HttpRequest, job: PoolingJob, upstream: Upstream) -> None:
    request.holding.resize(job.size, job.limits)
    call = PoolingCall(job, request.id)
    hang_up = asyncio.create_task(request.wait_for_hang_up())
    hang_up.add_done_callback(lambda _: call.cancel())
    upstream.start(call, request.trace_headers())
    try:
        outputs = await call.result
    finally:
        hang_up.cancel()
    if isinstance(outputs, NpuError):
        raise outputs
    request.holding.resize(job.size + outputs.values.nbytes, job.limits)
    for part, is_last in job.writer.parts(outputs):
        if not request.has_answered:
            await request.start(200, JSON, len(part) if is_last else None)
        await request.write(part, is_last)
        if not is_last:
            # Other requests get a turn.
            await asyncio.sleep(0)
