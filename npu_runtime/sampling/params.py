"""A request's sampling parameters, with the names, defaults and ranges of Triton's vLLM backend."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from npu_runtime.errors import InvalidRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.markers import Markers
from npu_runtime.sampling.structure import Structure
from npu_runtime.validation import Settings, check_utf8

_GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 0.01
MOST_BIASES = 1024
_LONGEST_CACHE_SALT = 1024

_TokenId = Annotated[int, Field(ge=0)]
# Otherwise a long list of wrong values would make as many errors.
_TokenIds = Annotated[tuple[_TokenId, ...], Field(fail_fast=True)]


class SamplingParams(Settings):
    subject = "sampling parameters"
    error = InvalidRequestError
    nullable = frozenset({"max_tokens"})

    max_tokens: int | None = Field(default=16, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    # Bounded so that a penalised logit stays finite in float32.
    repetition_penalty: float = Field(default=1, ge=1e-9, le=1e9)
    seed: int | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(fail_fast=True)] = ()
    stop_token_ids: _TokenIds = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = Field(default=None, ge=-1)
    n: int = Field(default=1, ge=1)
    # As pairs, so that the parameters stay hashable.
    logit_bias: tuple[tuple[_TokenId, float], ...] = Field(default=(), max_length=MOST_BIASES, fail_fast=True)
    allowed_token_ids: _TokenIds | None = Field(default=None, min_length=1)
    bad_words: tuple[Annotated[str, Field(min_length=1, max_length=128)], ...] = Field(
        default=(), max_length=1024, fail_fast=True
    )
    structured_outputs: Structure | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0)
    # A chat sets this. Stop strings then apply only to its answer's content.
    markers: Markers | None = None
    # Requests share cached prefixes and suffix drafts only if their salts are equal. A salt is a secret.
    cache_salt: str | None = Field(default=None, repr=False)
    # No effect: the tokenizers in use add no such spaces.
    spaces_between_special_tokens: bool = True
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    lora_name: str | None = Field(default=None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _translate_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        keys = dict(given)
        if (older := keys.pop("guided_decoding", None)) is not None:
            if keys.get("structured_outputs") is not None:
                raise ValueError("'guided_decoding' is the older name of 'structured_outputs'; give only one")
            keys["structured_outputs"] = older
        return keys

    @field_validator("stop", "bad_words", mode="before")
    @classmethod
    def _accept_one_phrase(cls, phrases: Any) -> Any:
        return (phrases,) if isinstance(phrases, str) else phrases

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _accept_a_mapping(cls, biases: Any) -> Any:
        return tuple(biases.items()) if isinstance(biases, dict) else biases

    @field_validator("logit_bias")
    @classmethod
    def _clamp_biases(cls, biases: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
        return tuple((token_id, max(-100.0, min(bias, 100.0))) for token_id, bias in dict(biases).items())

    @field_validator("temperature")
    @classmethod
    def _round_temperature(cls, temperature: float) -> float:
        return 0 if temperature < _GREEDY_BELOW else max(temperature, _LOWEST_TEMPERATURE)

    @field_validator("seed")
    @classmethod
    def _drop_unset_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @field_validator("cache_salt", mode="before")
    @classmethod
    def _check_cache_salt(cls, salt: Any) -> str:
        # Pydantic's own checks would quote the salt in the error, which may end up in a log.
        name = f"{cls.subject}: 'cache_salt'"
        if not isinstance(salt, str) or not 1 <= len(salt) <= _LONGEST_CACHE_SALT:
            raise InvalidRequestError(f"{name} must be a string of 1 to {_LONGEST_CACHE_SALT} characters")
        return check_utf8(salt, name)

    @model_validator(mode="after")
    def _check_combinations(self) -> "SamplingParams":
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"{self.subject}: 'min_tokens' ({self.min_tokens}) exceeds 'max_tokens' ({self.max_tokens})"
            )
        if self.stop and not self.detokenize:
            raise InvalidRequestError(f"{self.subject}: 'stop' needs 'detokenize' to be true")
        return self

    @model_validator(mode="after")
    def _check_limits(self, validation: ValidationInfo) -> "SamplingParams":
        limits = RequestLimits.of(validation)
        limits.check("max_n", self.n, "'n' is {}")
        limits.check("max_stop_strings", len(self.stop), "'stop' has {} strings")
        limits.check("max_stop_length", max(map(len, self.stop), default=0), "a 'stop' has {} characters")
        return self

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
