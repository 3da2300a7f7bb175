"""Decides what happens to a key that its route does not take: it is refused if it could change the result."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.failures import NoThreadsError
from npu_runtime.validation import quote

MOST_KEYS = 200

# These concern the vendors' accounts, storage and speed, or features that are refused in any case.
_WITHOUT_EFFECT = frozenset(
    """
    access_programs background_options betas billing_policy cache_control diagnostics early_stopping
    guided_decoding_backend inference_geo max_tool_calls media_io_kwargs metadata mm_payload
    mm_processor_kwargs prediction prompt_cache_key prompt_cache_options prompt_cache_retention request_id
    return_mm_kwargs safety_identifier service_tier session_id speed storage_routing store stream_interval
    user user_profile_id workspace_id
    """.split()  # noqa: SIM905
)

_STATELESS = "the server stores no conversation, so send the whole history"
_NO_VENDOR_TOOLS = "the server runs no tools of its own"
_NO_BEAMS = "there is no beam search"
# For each key, the values that ask for nothing, and why others are refused. Null and empty values always
# pass.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "audio": ((), "answers are text"),
    "image": ((), "an image is a part of a message's content"),
    "modalities": ((["text"],), "answers are text"),
    "functions": ((), "use 'tools'"),
    "function_call": (("none",), "use 'tool_choice'"),
    "suffix": ((), "there is no filling in the middle"),
    "verbosity": (("medium",), "the model has no such setting"),
    "moderation": ((), "the server moderates nothing"),
    "web_search_options": ((), _NO_VENDOR_TOOLS),
    "mcp_servers": ((), _NO_VENDOR_TOOLS),
    "container": ((), _NO_VENDOR_TOOLS),
    "background": ((False,), "the server stores no responses"),
    "previous_response_id": ((), _STATELESS),
    "previous_input_messages": ((), _STATELESS),
    "conversation": ((), _STATELESS),
    "thread": ((), _STATELESS),
    "resumption": ((), _STATELESS),
    "compaction": ((), "the server never shortens a conversation"),
    "fallbacks": ((), "the server never changes to another model"),
    "chat_template": ((), "the server runs no client's template; set 'chat_template' in model.json"),
    "use_beam_search": ((False,), _NO_BEAMS),
    "length_penalty": ((1,), _NO_BEAMS),
    "prompt_embeds": ((), "a prompt is a text or token ids"),
    "logprob_token_ids": ((), "ask for the likeliest tokens instead"),
    "logits_processors": ((), "the server runs no client's code"),
    "vllm_xargs": ((), "there are no extensions to take them"),
    "repetition_detection": ((), "use the penalties"),
    "watermarking": ((False,), "answers have no watermark"),
    "kv_transfer_params": ((), "caches are not transferred"),
    "ec_transfer_params": ((), "caches are not transferred"),
    "routed_experts_prompt_start": ((0,), "the chosen experts are not returned"),
    "return_weight_versions": ((False,), "weights have no versions"),
    "return_token_offsets": ((False,), "use the 'text_offset' of 'logprobs'"),
    "return_prompt_text": ((False,), "use /tokenize and /detokenize"),
    "enable_response_messages": ((False,), "use /tokenize and /detokenize"),
}
# The names that other servers have for a sampling parameter.
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "stop_strings": "stop",
    "stop_words": "stop",
    "temp": "temperature",
}
# Other routes take these, and there false is not the default.
_TRUE_BY_DEFAULT = ("add_generation_prompt", "parallel_tool_calls")
_LONGEST_NAME = 64
# From this length on, a name may have two wrong characters and still count as misspelt.
_LONG_NAME = 10


def refuse_or_ignore(
    key: str, value: Any, taken_here: frozenset[str], taken_elsewhere: frozenset[str]
) -> bool:
    """Raises unless the key can be left out. Returns whether it is unknown, and so worth a log line."""
    if key in _WITHOUT_EFFECT:
        return False
    if key in _REFUSED:
        neutral, reason = _REFUSED[key]
        # An empty object still turns the search on.
        is_empty = value in ("", [], {}) and key != "web_search_options"
        if not (is_empty or value in neutral or str(value).lower() in map(str.lower, map(str, neutral))):
            kind = NoThreadsError if key == "thread" else UnsupportedRequestError
            raise kind(f"{key!r} is not supported: {reason}")
        return False
    if key in taken_elsewhere:
        default = key in _TRUE_BY_DEFAULT
        if value is default or value in ("", [], {}):
            return False
        raise UnsupportedRequestError(f"{key!r} is a key of another route, and this one does not take it")
    if key in _OTHER_NAMES:
        raise _misspelt("the request", key, _OTHER_NAMES[key])
    refuse_near_misses("the request", [key], _misspellable(taken_here, taken_elsewhere))
    return True


def refuse_near_misses(subject: str, given: Iterable[str], known: frozenset[str]) -> None:
    for key in islice(given, MOST_KEYS):
        if key not in known and (meant := _near_miss(key[:_LONGEST_NAME], known)):
            raise _misspelt(subject, key, meant)


def _misspelt(subject: str, key: str, meant: str) -> InvalidRequestError:
    return InvalidRequestError(f"{subject}: unknown key {quote(key)}, the nearest valid key is {meant!r}")


@lru_cache
def _misspellable(taken_here: frozenset[str], taken_elsewhere: frozenset[str]) -> frozenset[str]:
    """The short keys of other routes, such as `text` or `input`, are too close to other clients' own keys."""
    return taken_here.union(_REFUSED, (key for key in taken_elsewhere if len(key) >= _LONG_NAME))


@lru_cache(maxsize=1024)
def _near_miss(key: str, known: frozenset[str]) -> str | None:
    """The known key from which this one differs only in its case, its separators or a slip of the finger."""
    by_letters = {_letters(name): name for name in known}
    typed = _letters(key)
    for letters in difflib.get_close_matches(typed, by_letters, cutoff=0.7):
        edits = difflib.SequenceMatcher(None, typed, letters).get_opcodes()
        wrong = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
        is_swap = wrong == 2 and sorted(typed) == sorted(letters)
        if is_swap or wrong <= (2 if len(letters) >= _LONG_NAME else 1):
            return by_letters[letters]
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
