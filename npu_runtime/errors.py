"""Errors whose message is meant for the user."""


class NpuError(Exception):
    """Base class. Raised itself when the engine fails on a valid request."""


class ConfigError(NpuError):
    """The settings, the checkpoint or the machine do not allow the model to start."""


class InvalidRequestError(NpuError):
    """The request is wrong, and would be wrong on any server."""


class UnsupportedRequestError(NpuError):
    """The request asks for a feature that this backend lacks."""


class UnavailableError(NpuError):
    """The engine takes no more requests."""
