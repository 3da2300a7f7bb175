"""Errors whose message is meant for the user."""


class NpuError(Exception):
    """Base class. Raised itself when the engine fails on a valid request."""

    # Triton's name for this kind of error.
    code = "INTERNAL"


class ConfigError(NpuError):
    """The settings, the checkpoint or the machine do not allow the model to start."""


class InvalidRequestError(NpuError):
    """The request is wrong, and would be wrong on any server."""

    code = "INVALID_ARG"


class UnsupportedRequestError(NpuError):
    """The request asks for a feature that this backend lacks."""

    code = "UNSUPPORTED"


class UnavailableError(NpuError):
    """The engine takes no more requests."""

    code = "UNAVAILABLE"


class CancelledError(NpuError):
    code = "CANCELLED"

    def __str__(self) -> str:
        return "The request was cancelled"
