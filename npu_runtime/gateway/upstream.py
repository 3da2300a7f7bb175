"""The gateway's connections to Triton, and the socket on which the engines send their tokens."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2

from npu_runtime.errors import UnavailableError
from npu_runtime.gateway.triton_stream import Headers, StreamCall
from npu_runtime.triton.updates import SECRET_LENGTH

_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    # Triton may be started again, and is then to be used at once.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    # One response holds all the vectors of a request.
    ("grpc.max_receive_message_length", -1),
]
# A line may hold the logprobs of a whole vocabulary.
_LONGEST_LINE = 1 << 30
_METRICS_SECONDS = 5


class Upstream:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL)
        self._stream_infer = self._channel.stream_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            service_pb2.ModelInferRequest.SerializeToString,
            service_pb2.ModelStreamInferResponse.FromString,
        )
        # By secret. The event loop holds a task only weakly.
        self._calls: dict[bytes, tuple[StreamCall, asyncio.Task[None]]] = {}

    async def listen(self, updates_socket: Path) -> None:
        self._listener = await asyncio.start_unix_server(
            self._read_engine, updates_socket, limit=_LONGEST_LINE
        )

    def start(self, call: StreamCall, headers: Headers) -> None:
        secret = call.secret.encode()
        task = asyncio.create_task(call.run(self._stream_infer, headers))
        self._calls[secret] = call, task
        task.add_done_callback(lambda _: self._calls.pop(secret))

    async def close(self) -> None:
        self._listener.close()
        await self._channel.close()

    async def _read_engine(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The gateway's own end cancels this, which Python before 3.12 would log as an error.
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                line = await reader.readuntil(b"\n")
                if running := self._calls.get(line[:SECRET_LENGTH]):
                    running[0].take(line)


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
