"""The `structured_outputs` parameter, with vLLM's keys."""

import json
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from npu_runtime.errors import InvalidRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.validation import Settings

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
# They choose among vLLM's grammar libraries. Triton's OpenAI frontend sends them.
_IGNORED = ("backend", "_backend", "backend_was_auto", "_backend_was_auto", "disable_fallback")
# A grammar spells out what a schema says briefly, and the tools of a chat arrive as a grammar.
GRAMMAR_BYTES_PER_SCHEMA_BYTE = 4


class Structure(Settings):
    subject = "sampling parameters, in 'structured_outputs'"
    error = InvalidRequestError
    model_config = ConfigDict(serialize_by_alias=True)

    # pydantic's models have a method of this name.
    json_schema: str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = Field(default=None, min_length=1)
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any, validation: ValidationInfo) -> Any:
        if isinstance(given, str):
            given = RequestLimits.of(validation).read_parameters(given, "'structured_outputs'")
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key not in _IGNORED and value is not None}

    @field_validator("json_schema", "structural_tag", mode="before")
    @classmethod
    def _accept_objects(cls, value: Any) -> Any:
        return json.dumps(value) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_kind(self, validation: ValidationInfo) -> "Structure":
        given = self.model_dump(exclude_defaults=True)
        size = len(json.dumps(given, ensure_ascii=False).encode())
        what = "'structured_outputs' has {} bytes"
        if self.grammar is not None:
            what = f"the grammar of 'structured_outputs' or 'tools' has {size} bytes, which count as {{}}"
            size //= GRAMMAR_BYTES_PER_SCHEMA_BYTE
        RequestLimits.of(validation).check("max_schema_bytes", size, what)
        if sum(kind in given for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        if self.disable_additional_properties:
            raise ValueError("in place of 'disable_additional_properties', set that in the schema")
        return self
