"""The bodies of OpenAI's requests. Keys that are not named here are sampling parameters."""

from typing import Annotated, Any, TypeVar

from pydantic import Field, StrictInt, field_validator

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import Settings, quote

# They concern OpenAI's own accounts and storage.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_MOST_ANSWERS = 1024

_Self = TypeVar("_Self", bound="Body")
_Item = TypeVar("_Item")
# Otherwise each wrong item of a long list would make an error.
_List = Annotated[list[_Item], Field(fail_fast=True)]


class Body(Settings):
    subject = "the request"
    error = InvalidRequestError

    model: str
    stream: bool = False
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    response_format: dict[str, Any] = Field(default_factory=dict)

    @field_validator("stream_options", mode="before")
    @classmethod
    def _drop_other_options(cls, options: Any) -> Any:
        return {"include_usage": options.get("include_usage")} if isinstance(options, dict) else options

    @classmethod
    def read(cls: type[_Self], given: dict[str, Any]) -> tuple[_Self, dict[str, Any]]:
        """The body, and the sampling parameters that it asks for."""
        given = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        body = cls.model_validate({key: value for key, value in given.items() if key in cls.model_fields})
        keys = {key: value for key, value in given.items() if key not in cls.model_fields}
        if keys.pop("modalities", ["text"]) != ["text"]:
            raise UnsupportedRequestError("the only one of the 'modalities' is text")
        if keys.get("top_p") == 0:
            keys |= {"top_p": 1, "top_k": 1}
        if structure := _structure_of(body.response_format):
            add_structure(keys, structure)
        return body, keys


class CompletionBody(Body):
    prompt: str | _List[str] | _List[StrictInt] | _List[_List[StrictInt]]
    echo: bool = False
    suffix: str = ""
    best_of: int = 1

    def prompts(self) -> list[Any]:
        """Each a text or a list of token ids."""
        prompt = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def params(self, keys: dict[str, Any], limits: RequestLimits) -> SamplingParams:
        params = SamplingParams.model_validate(keys, context=limits)
        if self.suffix or self.best_of not in (1, params.n):
            raise UnsupportedRequestError("'suffix' and 'best_of' are not supported")
        if self.echo and (params.logprobs is not None or not isinstance(self.prompts()[0], str)):
            raise UnsupportedRequestError("'echo' is not supported with 'logprobs' or a prompt of token ids")
        if len(self.prompts()) * params.n > (most := max(_MOST_ANSWERS, limits.max_n)):
            raise InvalidRequestError(f"the prompts and 'n' ask for more than {most} answers")
        return params


class ChatBody(Body):
    messages: list[Any]
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)

    def params(self, keys: dict[str, Any], limits: RequestLimits) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("'top_logprobs' needs 'logprobs' to be true")
        own = {
            "max_tokens": self.max_completion_tokens or keys.get("max_tokens"),
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return SamplingParams.model_validate(keys | own, context=limits)

    def template_variables(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return implied | self.chat_template_kwargs


def add_structure(keys: dict[str, Any], structure: dict[str, Any]) -> None:
    if "structured_outputs" in keys:
        raise InvalidRequestError(
            "give only one of 'response_format', 'structured_outputs' and a forced tool"
        )
    keys["structured_outputs"] = structure


def _structure_of(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
    raise InvalidRequestError(
        f"'response_format' cannot be {quote(response_format)}: "
        "its type is text, json_object, or json_schema with a schema"
    )
