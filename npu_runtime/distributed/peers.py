"""What ranks tell each other on the host, over the default process group, which is always gloo."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# A message's first frame holds its length, and for a usual step all the rest too.
_FRAME_BYTES, _LENGTH_BYTES = 4096, 8
_FOREVER = timedelta(days=10_000)
_UNUSED_TAG = 1


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def largest(values: Sequence[int]) -> list[int]:
    """Of each value, over all ranks. Waits for all of them."""
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def share(message: Any) -> list[Any]:
    """Every rank's message, in the order of the ranks. Waits for all of them."""
    text = json.dumps(message).encode()
    (longest,) = largest([len(text)])
    # JSON ignores the spaces that make the messages equally long.
    own = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, own)
    return [json.loads(each.numpy().tobytes()) for each in everyones]


def start_sending(message: Any, ranks: Sequence[int]) -> list[Any]:
    """Returns the transfers, each of which must be waited for."""
    text = json.dumps(message, separators=(",", ":")).encode()
    framed = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_FRAME_BYTES)
    whole = torch.frombuffer(framed, dtype=torch.uint8)
    frames = [frame for frame in (whole[:_FRAME_BYTES], whole[_FRAME_BYTES:]) if len(frame)]
    return [dist.isend(frame, rank) for rank in ranks for frame in frames]


def start_sending_bytes(content: bytearray, ranks: Sequence[int]) -> list[Any]:
    """For what is too large for JSON. A message before it must tell its length to `receive_bytes`."""
    return [dist.isend(torch.frombuffer(content, dtype=torch.uint8), rank) for rank in ranks]


def receive(rank: int) -> Any:
    """Has no time limit, since a worker may be idle for any time. Fails if the connection ends."""
    framed = receive_bytes(rank, _FRAME_BYTES)
    end = _LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES], "little")
    if end > _FRAME_BYTES:
        framed += receive_bytes(rank, end - _FRAME_BYTES)
    return json.loads(framed[_LENGTH_BYTES:end])


def process_groups() -> list[Any]:
    """All that this process belongs to, of any backend."""
    return list(dist.distributed_c10d._world.pg_map)


def disconnect() -> None:
    """Fails all that waits in a gloo group of this process, here and on the other ranks.

    gloo has no abort, but a receive that times out closes every connection of its group.
    """
    for group, (backend, _) in list(dist.distributed_c10d._world.pg_map.items()):
        if backend == "gloo":
            # One whose connection is closed already fails without closing the rest.
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def receive_bytes(rank: int, count: int) -> bytearray:
    buffer = bytearray(count)
    transfer: Any = dist.irecv(torch.frombuffer(buffer, dtype=torch.uint8), rank)
    transfer.wait(_FOREVER)
    return buffer
