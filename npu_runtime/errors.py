"""Errors whose message is meant for the user, and the part of such a message that a log may hold."""

import re
import traceback
from pathlib import Path


class NpuError(Exception):
    """Base class. Raised itself when the engine fails on a valid request."""

    # Triton's name for this kind of error.
    code = "INTERNAL"
    # The label under which a request that fails with it is counted.
    reason = "internal"


class ConfigError(NpuError):
    """The settings, the checkpoint or the machine do not allow the model to start."""


class InvalidRequestError(NpuError):
    """The request is wrong, and would be wrong on any server."""

    code = "INVALID_ARG"
    reason = "invalid"


class UnsupportedRequestError(NpuError):
    """The request asks for a feature that this backend lacks."""

    code = "UNSUPPORTED"
    reason = "unsupported"


def cannot_generate() -> UnsupportedRequestError:
    return UnsupportedRequestError("this model embeds or scores texts, so it cannot generate")


def cannot_pool() -> UnsupportedRequestError:
    return UnsupportedRequestError(
        "embeddings and scores need a pooling model, and this one generates; if it is an embedder or a "
        "reranker, set 'runner' to pooling in model.json"
    )


def cannot_see(cause: str = "") -> UnsupportedRequestError:
    return UnsupportedRequestError(f"this model takes no images, since {cause or 'it reads only text here'}")


class UnavailableError(NpuError):
    """The engine takes no more requests."""

    code = "UNAVAILABLE"
    reason = "unavailable"


class QueueFullError(UnavailableError):
    reason = "queue_full"


class QueueTimeoutError(UnavailableError):
    reason = "timeout"


class NoRoomError(UnavailableError):
    """A response does not fit in the shared memory through which it must reach Triton."""

    reason = "shared_memory"


class CancelledError(NpuError):
    code = "CANCELLED"
    reason = "cancelled"

    def __str__(self) -> str:
        return "The request was cancelled"


def failure_reasons(kind: type[NpuError] = NpuError) -> list[str]:
    subclasses = (reason for each in kind.__subclasses__() for reason in failure_reasons(each))
    return sorted({kind.reason, *subclasses})


# The names of inputs, parameters and limits. Anything else in quotes may be a client's text.
_OWN_NAMES = """
    add_generation_prompt add_special_tokens allowed_token_ids arguments audio background bad_words
    beam_width best_of budget_tokens cache_salt chat_template chat_template_kwargs choice compaction
    container content context_management continue_final_message continuous_usage_stats conversation
    detokenize disable_parallel_tool_use documents ec_transfer_params echo effort embedding_request
    enable_response_messages fallbacks format frequency_penalty function_call functions grammar
    guided_choice guided_decoding guided_grammar guided_json guided_regex guided_whitespace_pattern
    ignore_eos image include include_reasoning include_stop_str_in_output include_usage input input_ids
    input_schema instructions json json_object kv_transfer_params length_penalty logit_bias
    logits_processors logprob_token_ids logprobs lora_name markers max_body_bytes max_completion_tokens
    max_logprob_bytes max_logprobs max_model_len max_n max_open_bytes max_output_tokens max_parameter_bytes
    max_parameter_depth max_prompt_bytes max_schema_bytes max_stop_length max_stop_strings max_tokens
    max_unsent_bytes max_waiting_requests mcp_servers messages metadata min_p min_tokens modalities mode
    model moderation n name output_config output_format parallel_tool_calls parameters presence_penalty
    previous_input_messages previous_response_id priority prompt prompt_embeds prompt_logprobs reasoning
    reasoning_effort regex repetition_detection repetition_penalty response_format resumption
    return_prompt_text return_token_ids return_token_offsets return_token_strs return_tokens_as_token_ids
    return_weight_versions role routed_experts_prompt_start sampling_parameters seed skip_special_tokens
    spaces_between_special_tokens stop stop_sequences stop_token_ids stop_words stream stream_options
    structural_tag structured_outputs suffix system task_budget temperature text text_input thinking
    thinking_token_budget thread timeout tokens tool_calls tool_choice tools top_k top_logprobs top_p
    truncate_prompt_tokens truncation truncation_side type use_beam_search verbosity vllm_xargs watermarking
    web_search_options
    dimensions embed_dtype enable_lora encoding_format endianness instruction max_texts max_tokens_per_doc
    max_tokens_per_query padding pooling_params prompt_name queries query runner score_request top_n
    use_activation
    allowed_media_domains detail language_model_only limit_mm_per_prompt max_fetch_seconds max_image_bytes
    max_image_pixels mm_processor_kwargs
""".split()  # noqa: SIM905
# After any other colon may come the message of a template or a library, which need not quote what it repeats.
_OWN_COLONS = ("parameters", "'structured_outputs'", "the request(?:, in '[a-z_]+')?", "is too long")
_OWN_TEXT = "|".join(
    [
        *(f"{words}: " for words in _OWN_COLONS),
        f"'(?:{'|'.join(_OWN_NAMES)})'",
        r"(?<=[a-z]{2})'s\b",
        r"[A-Za-z0-9 ,.;_=`/()+-]",
    ]
)
# Own text, or a quoted value whose end is certain: it has no escape, and was not shortened in its middle.
_PIECE = re.compile(rf"({_OWN_TEXT})|'(?![^']*\.\.\.)[^'\\\n]*'")
# What Triton and the backend put before a message.
_PREFIXES = re.compile(r"(?:in ensemble '[\w.-]+', |\[[A-Z_]+\] |Error generating stream: )*")
_LONGEST_CAUSE = 300


def loggable_cause(error: BaseException) -> str:
    """One line without any text of the request.

    Quoted values are hidden, and the line ends where other such text could begin. An exception from outside
    this package is given only by its type and the place that raised it.
    """
    if not isinstance(error, NpuError):
        places = traceback.extract_tb(error.__traceback__, limit=-1)
        return type(error).__name__ + "".join(f" at {Path(at.filename).name}:{at.lineno}" for at in places)
    message = _PREFIXES.sub("", str(error)[: 2 * _LONGEST_CAUSE], count=1)
    cause = ""
    position = 0
    while piece := _PIECE.match(message, position, _LONGEST_CAUSE):
        cause += piece[1] or "'...'"
        position = piece.end()
    if position < len(message):
        cause = f"{cause.rstrip()} ...".lstrip()
    if error.__cause__ is not None and not isinstance(error.__cause__, NpuError):
        cause += f" ({loggable_cause(error.__cause__)})"
    return cause
