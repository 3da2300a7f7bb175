"""The `markers` parameter, by which a chat tells the engine where its answer's content is."""

from typing import Annotated, Literal

from pydantic import Field

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import Settings

_Marker = Annotated[str, Field(min_length=1, max_length=64)]
_Markers = Annotated[tuple[_Marker, ...], Field(max_length=32, fail_fast=True)]

# "opening" is any place where reasoning, content or a call may begin. At the "start" of an answer the same
# may begin, but whitespace is content unless a marker follows it. "reasoning" becomes "begun_reasoning"
# with its first text, after which whitespace is part of it.
Place = Literal["start", "opening", "reasoning", "begun_reasoning", "content"]
IN_REASONING = ("reasoning", "begun_reasoning")


class Markers(Settings):
    subject = "sampling parameters, in 'markers'"
    error = InvalidRequestError

    # Where the prompt leaves the answer.
    place: Place = "start"
    reasoning_starts: _Markers = ()
    reasoning_ends: _Markers = ()
    # These are skipped at an opening.
    layout: _Markers = ()
    # These lead from the content to another opening.
    content_ends: _Markers = ()
    # These begin a call at an opening or within the content.
    call_starts: _Markers = ()
    # These begin a call only at an opening.
    opening_call_starts: _Markers = ()
    # These special tokens stay in the text whatever `skip_special_tokens` says, and a grammar may use them.
    special_tokens: _Markers = ()
