"""How large a request may be, and how the guard says no."""

import math
from dataclasses import dataclass
from http import HTTPStatus

from npu_runtime.triton.loaded import LoadedEngines

_DEFAULT_REQUEST_BYTES = 64 << 20
# Up to this size, the engine refuses a request itself and names the exact limit.
_LEAST_TEXT_BYTES = 16 << 20
# For the names, shapes and small inputs around a prompt and its parameters.
_ENVELOPE_BYTES = 64 << 10
_UPLOAD_BYTES = 512 << 20
_SMALL_REQUEST_BYTES = 256 << 10


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class SizeLimit:
    most_bytes: float
    description: str

    def check(self, size: int) -> None:
        if size > self.most_bytes:
            raise RefusedError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"the request has at least {size} bytes, but {self.description}",
            )


NO_LIMIT = SizeLimit(math.inf, "")


class Limits:
    def __init__(self, engines: LoadedEngines, max_request_bytes: int | None) -> None:
        self._engines = engines
        self._max_request_bytes = max_request_bytes
        # What the large requests that are still arriving hold together. `Upload` keeps it up to date.
        self.uploading_bytes = 0

    def for_request(self) -> SizeLimit:
        """Limits an HTTP body or a gRPC message, both as it is sent and once it is decompressed."""
        most_bytes = self._max_request_bytes
        if most_bytes is None:
            # JSON's escapes take up to six bytes for one. Parameters are JSON already, and so grow less.
            escaped = [6 * prompt + 4 * parameters for prompt, parameters, _ in self._engine_limits()]
            escaped += map(sum, self._engine_limits())
            most_bytes = max([_DEFAULT_REQUEST_BYTES, *escaped])
        return SizeLimit(most_bytes, f"the server's limit --max-request-bytes is {most_bytes}")

    def for_text(self) -> SizeLimit:
        """Limits a prompt with its parameters, which would stall decoding on its way to being refused."""
        allowed = [prompt + 2 * parameters + images for prompt, parameters, images in self._engine_limits()]
        if self._max_request_bytes is not None or not allowed:
            return NO_LIMIT
        most_bytes = max(_LEAST_TEXT_BYTES, *allowed) + _ENVELOPE_BYTES
        return SizeLimit(
            most_bytes,
            f"the server's limit for a prompt with its parameters is {most_bytes}; "
            "it follows 'max_prompt_bytes' and 'max_parameter_bytes', and 'max_image_bytes' for a model that "
            "takes images, unless --max-request-bytes is set",
        )

    def check_message(self, model: str, size: int) -> None:
        """A gRPC message to an engine is a prompt with its parameters."""
        if size > _LEAST_TEXT_BYTES and model in self._engines.current():
            self.for_text().check(size)

    def _engine_limits(self) -> list[tuple[int, int, int]]:
        """The bytes that each engine takes of a prompt, of parameters, and of images in base64."""
        sizes = []
        for engine in self._engines.current().values():
            limits = engine.config.request_limits
            # Base64 makes four characters of three bytes, and may have line breaks.
            images = limits.max_image_bytes * 3 // 2 if engine.image_format else 0
            sizes.append((limits.max_prompt_bytes, limits.max_parameter_bytes, images))
        return sizes


class Upload:
    """One request's share of the memory for requests that are still arriving."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._size = 0

    def grow_to(self, size: int) -> None:
        # Small requests always pass, so that a client who fills this memory cannot lock others out.
        if size <= _SMALL_REQUEST_BYTES:
            return
        self._limits.uploading_bytes += size - self._size
        self._size = size
        # A request that is alone may be as large as its own limit allows.
        if self._limits.uploading_bytes > max(_UPLOAD_BYTES, size):
            raise RefusedError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"the large requests that are now arriving hold over {_UPLOAD_BYTES} bytes; try again later",
            )

    def release(self) -> None:
        self._limits.uploading_bytes -= self._size
        self._size = 0
