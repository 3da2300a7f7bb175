"""The body of /detokenize, and the checks of a text or of token ids that other bodies share."""

from pydantic import StrictInt

from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.requests.body import Body, Context, Json, List
from npu_runtime.request_limits import ID_BYTES
from npu_runtime.validation import check_utf8

_LARGEST_ID = (1 << 31) - 1


def encode_text(text: str, context: Context, add_special_tokens: bool, must_fit: bool) -> list[int]:
    """Without `must_fit`, the text may be longer than the model takes."""
    size = len(check_utf8(text, "the prompt").encode())
    limits = context.model.limits
    limits.check("max_prompt_bytes", size, "the prompt is too long: it has {} bytes")
    tokenizer = context.model.tokenizer
    most = context.model.engine.max_model_len if must_fit else context.model.most_counted_tokens
    tokenizer.refuse_far_too_long(text, most)
    return tokenizer.encode(text) if add_special_tokens else tokenizer.encode_as_written(text)


def check_token_ids(token_ids: list[int], name: str, context: Context) -> list[int]:
    """The engine also checks them against its vocabulary."""
    limits = context.model.limits
    limits.check(
        "max_prompt_bytes", len(token_ids) * ID_BYTES, f"{name} is too long: its ids have {{}} bytes"
    )
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) <= _LARGEST_ID:
        raise InvalidRequestError(f"{name} holds a number that is no token id")
    return token_ids


class DetokenizeBody(Body):
    tokens: List[StrictInt]

    def prepare(self, context: Context) -> Json:
        token_ids = check_token_ids(self.tokens, "'tokens'", context)
        size = context.model.tokenizer.size
        if token_ids and max(token_ids) >= size:
            raise InvalidRequestError(
                f"'tokens' holds {max(token_ids)}, but token ids go from 0 to {size - 1}"
            )
        return {"prompt": context.model.tokenizer.text_of(token_ids)}
