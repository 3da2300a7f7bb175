"""What a request to a pooling model may ask for. docs/embeddings.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt, field_validator

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import Settings


def _in_lower_case(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


AnyCase = BeforeValidator(_in_lower_case)
Side = Literal["left", "right"]


class PoolingParams(Settings):
    """A key that is left out comes from model.json or from the checkpoint."""

    subject = "pooling parameters"
    error = InvalidRequestError

    dimensions: PositiveInt | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Annotated[Side, AnyCase] = "right"
    # These are for scoring. Zero is no limit.
    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0
    instruction: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("dimensions", mode="before")
    @classmethod
    def _read_list_of_one(cls, given: Any) -> Any:
        """Triton's vLLM backend takes it in this form."""
        return given[0] if isinstance(given, list) and len(given) == 1 and given[0] is not True else given

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _refuse_zero(cls, tokens: int | None) -> int | None:
        if tokens == 0:
            raise ValueError("it is a positive count, or -1 for the model's limit")
        return tokens
