"""How much one request may ask of a server. docs/operations.md has the table."""

from typing import Any

from pydantic import Field, PositiveInt, ValidationInfo

from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.validation import Settings, parse_json_object

# Parsing holds the GIL, and a list or an object costs far more than its two bytes.
_MOST_BRACKETS = 500_000
# What one token id counts for in the limits on bytes.
ID_BYTES = 4
# A client that neither reads its responses nor goes on with its body for this long is dropped.
STALL_SECONDS = 30


class RequestLimits(Settings):
    subject = "model.json, in 'request_limits'"
    error = ConfigError

    max_prompt_bytes: PositiveInt = 8 << 20
    max_parameter_bytes: PositiveInt = 4 << 20
    # Python's own JSON functions give up a little below 1,000 levels.
    max_parameter_depth: int = Field(default=128, ge=1, le=500)
    max_stop_strings: PositiveInt = 256
    max_stop_length: PositiveInt = 1024
    max_n: PositiveInt = 128
    max_texts: PositiveInt = 2048
    max_image_bytes: PositiveInt = 20 << 20
    max_image_pixels: PositiveInt = 64 << 20
    max_fetch_seconds: float = Field(default=10, gt=0, le=3600)
    max_open_pixel_bytes: PositiveInt = 2 << 30
    max_schema_bytes: PositiveInt = 256 << 10
    max_logprob_bytes: PositiveInt = 64 << 20
    max_unsent_bytes: PositiveInt = 64 << 20
    max_body_bytes: PositiveInt = 32 << 20
    max_waiting_requests: PositiveInt = 10_000
    max_open_bytes: PositiveInt = 256 << 20
    # Triton gives up on its models after 30 s.
    max_unload_seconds: float = Field(default=25, ge=0)

    @staticmethod
    def of(validation: ValidationInfo) -> "RequestLimits":
        """Those that were given to `model_validate` as its context."""
        return validation.context or DEFAULT_LIMITS

    def describe(self, key: str) -> str:
        return f"the server's limit {key!r} is {getattr(self, key)}"

    def check(self, key: str, amount: int, what: str) -> None:
        """`what` has `{}` for the amount."""
        if amount > getattr(self, key):
            raise InvalidRequestError(f"{what.format(amount)}, but {self.describe(key)}")

    def read_parameters(self, text: str | bytes, name: str) -> dict[str, Any]:
        self.check("max_parameter_bytes", len(text), f"{name} has {{}} bytes")
        return self.read_object(text, name)

    def read_object(self, text: str | bytes, name: str) -> dict[str, Any]:
        brackets = sum(map(text.count, "[{")) if isinstance(text, str) else sum(map(text.count, b"[{"))
        if brackets > _MOST_BRACKETS:
            raise InvalidRequestError(f"{name} opens {brackets} brackets, but the limit is {_MOST_BRACKETS}")
        parsed = parse_json_object(text, name, InvalidRequestError)
        self.check("max_parameter_depth", _depth_of(parsed), f"{name} is nested {{}} levels deep")
        return parsed


DEFAULT_LIMITS = RequestLimits()


def too_long(size: str, max_model_len: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt is too long: it has {size}, and 'max_model_len' is {max_model_len} tokens, "
        "which includes the answer"
    )


def _depth_of(parsed: dict[str, Any]) -> int:
    level: list[Any] = [parsed]
    depth = 0
    while level:
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level, depth = [each for own in members for each in own if type(each) in (dict, list)], depth + 1
    return depth
