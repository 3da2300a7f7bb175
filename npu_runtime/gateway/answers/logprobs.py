"""OpenAI's shapes for logprobs. The engine gives a dict for each token, by id, with that token first."""

from npu_runtime.gateway.answers.writer import Json
from npu_runtime.triton.updates import Scores

# JSON has no minus infinity. OpenAI sends this.
_LOWEST_LOGPROB = -9999.0


def logprob_of(entry: Json) -> float:
    return _LOWEST_LOGPROB if entry["logprob"] is None else max(_LOWEST_LOGPROB, float(entry["logprob"]))


def name_of(token_id: str, entry: Json, by_id: bool) -> str:
    """A part of a character is named by its bytes, so that different tokens have different names."""
    if by_id:
        return f"token_id:{token_id}"
    if "bytes" in entry:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])
    return str(entry["decoded_token"])


def chat_entry(scores: Scores, top: int, by_id: bool = False) -> Json:
    """A token with its `top` likeliest alternatives, as chat completions and Responses have them."""
    tokens = [
        {
            "token": name_of(token_id, entry, by_id),
            "logprob": logprob_of(entry),
            "bytes": entry.get("bytes") or list(entry["decoded_token"].encode()),
        }
        for token_id, entry in scores.items()
    ]
    ranks = [entry["rank"] for entry in scores.values()]
    likeliest = sorted(range(len(tokens)), key=ranks.__getitem__)[:top]
    return tokens[0] | {"top_logprobs": [tokens[place] for place in likeliest]}


def with_finite_values(scores: Scores | None) -> Scores | None:
    """For vLLM's `prompt_logprobs`, which keep the engine's shape."""
    if scores is None:
        return None
    return {token_id: entry | {"logprob": logprob_of(entry)} for token_id, entry in scores.items()}
