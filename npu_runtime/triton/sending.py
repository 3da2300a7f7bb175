"""Sends responses through Triton's shared memory, which may have no room for them."""

import shutil
from typing import Any

import triton_python_backend_utils as pb_utils

from npu_runtime.errors import NoRoomError, NpuError

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Each process has 1 MiB of shared memory from its start.
_ALWAYS_FITS_BYTES = 64 << 10
# For what other requests and models take at the same moment.
_SPARE_BYTES = 16 << 20


def send(sender: Any, response: Any) -> None:
    """Raises NpuError, after which the sender can still send an error."""
    try:
        sender.send(response)
    except Exception as cause:
        if "shared memory" not in str(cause):
            raise NpuError(f"a response could not be sent: {cause}") from cause
        raise _no_room(response, "stream the answer or ask for less") from None


def check_room(response: Any, advice: str) -> None:
    if not _surely_fits(response):
        raise _no_room(response, advice)


def send_ahead_if_large(sender: Any, last_response: Any) -> Any:
    """Returns what is left to send with the final flag: the response, or None.

    A sender is closed by a final flag even if the response with it did not fit, and its client then waits for
    ever. So a response that may not fit goes first by itself. Otherwise the two stay together, since a gRPC
    client gets a flag without a response only if it has asked for that.
    """
    if not last_response or _surely_fits(last_response):
        return last_response
    send(sender, last_response)
    return None


def send_final(sender: Any, response: Any) -> None:
    sender.send(response, flags=_FINAL)


def _surely_fits(response: Any) -> bool:
    size = _size_of(response)
    return size <= _ALWAYS_FITS_BYTES or 2 * size + _SPARE_BYTES <= shutil.disk_usage("/dev/shm").free


def _no_room(response: Any, advice: str) -> NoRoomError:
    return NoRoomError(
        f"a response of {_size_of(response)} bytes does not fit in the server's /dev/shm; "
        f"{advice}, or give the server more shared memory"
    )


def _size_of(response: Any) -> int:
    arrays = [tensor.as_numpy() for tensor in response.output_tensors()]
    return sum(sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in arrays)
