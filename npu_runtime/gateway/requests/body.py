"""What the bodies of all routes share. A key that no field names may be a sampling parameter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, model_validator

from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.requests.keys import refuse_near_misses
from npu_runtime.gateway.served_model import ServedModel
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import Settings, quote

Json = dict[str, Any]

_Item = TypeVar("_Item")
# Otherwise each wrong item of a long list would make an error.
List = Annotated[list[_Item], Field(fail_fast=True)]

# Older releases of vLLM have a key for each kind of `structured_outputs`.
_GUIDED_KEYS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "structural_tag": "structural_tag",
}
SAMPLING_KEYS = frozenset({*SamplingParams.model_fields, *_GUIDED_KEYS, "guided_decoding"})


@dataclass(frozen=True)
class Context:
    """What a body needs beside its own fields."""

    request_id: str
    # The model's name as the client knows it.
    model_name: str
    model: ServedModel
    sampling_keys: Json
    # The images that have been fetched for it, by their URLs.
    fetched: Mapping[str, bytes] = field(default_factory=dict)


class BaseBody(Settings):
    subject = "the request"
    error = InvalidRequestError
    # The keys that are no fields, and that go to the engine as its parameters.
    parameter_keys: ClassVar[frozenset[str]] = frozenset()
    # The tasks of the engines that can answer.
    tasks: ClassVar[tuple[str, ...]] = ("generate", "embed", "classify")

    model: str = ""


class QueuedBody(BaseBody):
    priority: int = Field(default=0, ge=0, lt=1 << 64)
    timeout: int = Field(default=0, ge=0, lt=1 << 64)

    def queueing(self) -> dict[str, int]:
        return {"priority": self.priority, "timeout": self.timeout}


class Body(BaseBody, ABC):
    @abstractmethod
    def prepare(self, context: Context) -> Job | Json:
        """The work for the engine, or the whole answer if the engine has no part in it."""


class Section(Settings):
    """An object inside a body. As in the body, an unknown key is ignored unless it is a near miss."""

    error = InvalidRequestError

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_keys(cls, given: Any) -> Json:
        if not isinstance(given, dict):
            raise InvalidRequestError(f"{cls.subject}: it must be an object, not {quote(given)}")
        refuse_near_misses(cls.subject, given, frozenset(cls.model_fields))
        return {key: given[key] for key in cls.model_fields if key in given}


class _StreamOptions(Section):
    subject = "the request, in 'stream_options'"

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body, QueuedBody):
    parameter_keys = SAMPLING_KEYS
    tasks: ClassVar[tuple[str, ...]] = ("generate",)

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    def read_params(self, context: Context, own: Json, response_format: Json) -> SamplingParams:
        """`own` has the parameters that this route's fields stand for, and None for those left out."""
        keys = context.model.chat.sampling_defaults | context.sampling_keys
        for key, value in own.items():
            if value is not None:
                keys[key] = value
        # OpenAI's API takes this for greedy decoding.
        if keys.get("top_p") in (0, "0"):
            keys |= {"top_p": 1, "top_k": 1}
        guided = {kind: keys.pop(key) for key, kind in _GUIDED_KEYS.items() if key in keys}
        given = [keys.pop("structured_outputs", None), guided or None, _structure_of(response_format)]
        structures = [structure for structure in given if structure is not None]
        if len(structures) > 1:
            raise InvalidRequestError("give only one of 'response_format' and 'structured_outputs'")
        if structures:
            keys["structured_outputs"] = structures[0]
        keys.setdefault("max_tokens", self.default_max_tokens())
        params = SamplingParams.model_validate(keys, context=context.model.limits)
        return context.model.chat.capped(params)

    def default_max_tokens(self) -> int | None:
        return None

    def truncate(self, token_ids: list[int], context: Context, params: SamplingParams) -> list[int]:
        """As in vLLM, -1 keeps as many tokens as leave room for the answer."""
        kept = self.truncate_prompt_tokens
        if kept is None:
            return token_ids
        if kept == -1:
            kept = max(context.model.engine.max_model_len - (params.max_tokens or 1), 1)
        if self.truncation_side == "right":
            return token_ids[:kept]
        return token_ids[max(len(token_ids) - kept, 0) :]


def _structure_of(response_format: Json) -> Json | None:
    """Takes the form of chat completions, and the flat one of the other two routes."""
    match response_format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json": schema}
        case {"type": "structural_tag", "structures": list(), "triggers": list()}:
            return {"structural_tag": response_format}
    raise InvalidRequestError(
        f"'response_format' cannot be {quote(response_format)}: "
        "its type is text, json_object, or json_schema with a schema"
    )
