"""Validation of JSON objects that people write, with errors that say what to change."""

import difflib
import json
import reprlib
from collections.abc import Collection, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from npu_runtime.errors import ConfigError, InvalidRequestError, NpuError

_LONGEST_COMPARED_NAME = 64
_MOST_REPORTED_PROBLEMS = 5
# Each unknown one costs an error.
_MOST_KEYS = 1000
_QUOTED_CHARACTERS = 20
_SWITCHES = (bool, bool | None)

_shortener = reprlib.Repr()
_shortener.maxstring = 120
quote = _shortener.repr


def nearest(wrong: str, valid: Collection[str]) -> str:
    spellings = {name.lower(): name for name in valid}
    return spellings[difflib.get_close_matches(wrong[:_LONGEST_COMPARED_NAME].lower(), spellings, 1, 0)[0]]


def choose_from(wrong: str, valid: Collection[str]) -> str:
    return f"the nearest valid value is {nearest(wrong, valid)!r} (choose from {', '.join(valid)})"


def with_own_names(
    given: Mapping[str, Any], other_names: Mapping[str, str], subject: str, error: type[NpuError]
) -> dict[str, Any]:
    """Renames the keys that `other_names` has. Two names of one key must agree on its value."""
    renamed: dict[str, Any] = {}
    for key, value in given.items():
        name = other_names.get(key, key)
        if name in renamed and renamed[name] != value:
            raise error(f"{subject}: {name!r} has two values, under two of its names")
        renamed[name] = value
    return renamed


def check_utf8(text: str, name: str) -> str:
    """JSON can spell half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise InvalidRequestError(f"{name} is not valid UTF-8 at character {cause.start}") from None
    return text


def parse_json(text: str | bytes, name: str, error: type[NpuError], **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as cause:
        raise error(f"{name} is not valid JSON: {cause}{_explain_syntax(cause)}") from None
    except ValueError as cause:
        raise error(f"{name} is not valid JSON: {cause}") from None
    except RecursionError:
        raise error(f"{name} is nested too deeply, by hundreds of levels") from None


def _explain_syntax(cause: json.JSONDecodeError) -> str:
    """The parser says what it expected, but not what it found."""
    before, found = cause.doc[: cause.pos].rstrip(), cause.doc[cause.pos : cause.pos + _QUOTED_CHARACTERS]
    if not found:
        return "; it ends too early" if before else "; it is empty"
    if found.startswith(("//", "/*", "#")):
        return "; JSON has no comments, so remove this one"
    if found.startswith(("}", "]")) and before.endswith(","):
        return f"; remove the trailing comma before this {found[0]}"
    return f", at {found.splitlines()[0]!r}"


def parse_json_object(text: str | bytes, name: str, error: type[NpuError], **options: Any) -> dict[str, Any]:
    parsed = parse_json(text, name, error, **options)
    if not isinstance(parsed, dict):
        raise error(f"{name} must be a JSON object, not {quote(parsed)}")
    return parsed


def read_json_object(path: Path, **options: Any) -> dict[str, Any]:
    """`options` go to `json.loads`."""
    try:
        return parse_json_object(path.read_bytes(), str(path), ConfigError, **options)
    except OSError as cause:
        raise ConfigError(f"cannot read {path}: {cause.strerror}") from None


class Settings(BaseModel):
    """Immutable settings. Numbers and booleans may be written as strings, and null means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    subject: ClassVar[str]
    error: ClassVar[type[NpuError]]
    # Keys for which null differs from the default.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _explain_errors(cls, data: Any, validate: ModelWrapValidatorHandler[Any]) -> Any:
        if isinstance(data, dict):
            if len(data) > _MOST_KEYS:
                raise cls.error(f"{cls.subject}: there are {len(data)} keys, and most of them are unknown")
            defaulted = cls.model_fields.keys() - cls.nullable
            data = {key: value for key, value in data.items() if value is not None or key not in defaulted}
        try:
            return validate(data)
        except ValidationError as failure:
            # One for each key, since a list whose entries are refused also counts as too short.
            by_key = groupby(failure.errors(), key=lambda problem: problem["loc"][:1])
            problems = [cls._describe(next(own)) for _, own in islice(by_key, _MOST_REPORTED_PROBLEMS)]
            raise cls.error(f"{cls.subject}: {'; '.join(problems)}") from None

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(field.field_name)].annotation not in _SWITCHES:
            raise ValueError("it is not a true-or-false setting")
        return value

    @classmethod
    def _describe(cls, problem: ErrorDetails) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            valid = nearest(key, [field.alias or name for name, field in cls.model_fields.items()])
            misspelt = difflib.get_close_matches(key[:_LONGEST_COMPARED_NAME].lower(), [valid], cutoff=0.7)
            advice = "," if misspelt else "; this backend has no such setting, so remove it;"
            return f"unknown key {quote(key)}{advice} the nearest valid key is {valid!r}"
        if problem["type"] == "missing":
            return f"{key!r} is required"
        return f"{key!r} cannot be {quote(problem['input'])}: {reason[0].lower()}{reason[1:]}"


def read_json_if_present(path: Path) -> dict[str, Any]:
    """Returns an empty object if the file is missing."""
    return read_json_object(path) if path.exists() else {}
