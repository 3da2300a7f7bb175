"""The answer of /v1/completions."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from npu_runtime.gateway.answers.logprobs import logprob_of, name_of, with_finite_values
from npu_runtime.gateway.answers.openai import ChoicesWriter, Options
from npu_runtime.gateway.answers.writer import Json, joined
from npu_runtime.triton.updates import Scores, Update

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Echo(NamedTuple):
    text: str
    # The engine gives no entry for a prompt's first token.
    first_token: str


@dataclass
class _Choice:
    has_begun: bool = False
    # Where the next token starts in the choice's text.
    offset: int = 0
    # The rest is filled only for an answer that is not streamed.
    texts: list[str] = field(default_factory=list)
    held: defaultdict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, request_id: str, model: str, streams: bool, options: Options, echoes: list[Echo], is_empty: bool
    ) -> None:
        """`echoes` is empty without `echo`. With `is_empty`, the client has asked for no new token."""
        super().__init__(request_id, model, streams, options)
        self._echoes = echoes
        self._is_empty = is_empty
        self._choices: dict[int, _Choice] = {}

    def add(self, prompt: int, update: Update) -> bytes:
        if self._is_empty and update.finish_reason:
            update = Update(update.answer, finish_reason="length", cached_tokens=update.cached_tokens)
        return super().add(prompt, update)

    def _write(self, prompt: int, update: Update) -> bytes:
        first = prompt * self._answers_per_prompt
        if not update.prompt_logprobs:
            return self._extend(prompt, first + update.answer, update)
        # The engine scores a prompt once, and each of its choices repeats the scores.
        indices = range(first, first + self._answers_per_prompt)
        return b"".join(self._extend(prompt, index, update) for index in indices)

    def _whole_extras(self) -> Json:
        return {}

    def _extend(self, prompt: int, index: int, update: Update) -> bytes:
        options = self._options
        choice = self._choices.get(index) or self._choices.setdefault(index, _Choice())
        text = update.text
        lists: dict[str, list[Any]] = {}
        if not choice.has_begun:
            choice.has_begun = True
            if self._echoes:
                text = self._echoes[prompt].text + text
            if options.returns_token_ids:
                lists["prompt_token_ids"] = self._prompts[prompt].tolist()
        if options.returns_token_ids:
            lists["token_ids"] = list(update.token_ids)
        if options.returns_prompt_logprobs:
            lists["prompt_logprobs"] = [with_finite_values(scores) for scores in update.prompt_logprobs]
        if options.top_logprobs is not None:
            scored = [*update.prompt_logprobs, *update.logprobs] if self._echoes else [*update.logprobs]
            rows = [self._row(prompt, choice, scores) for scores in scored]
            lists |= {name: [row[place] for row in rows] for place, name in enumerate(_COLUMNS)}
        if self.streams:
            return self._chunk(_describe(index, text, update, lists))
        choice.texts.append(text)
        for name, values in lists.items():
            choice.held[name].append(self._hold(values))
        if update.finish_reason:
            whole = {name: joined(held) for name, held in self._choices.pop(index).held.items()}
            self._ended[index] = orjson.dumps(_describe(index, "".join(choice.texts), update, whole))
        return b""

    def _row(self, prompt: int, choice: _Choice, scores: Scores | None) -> tuple[Any, ...]:
        """One token's value in each of the columns."""
        by_id = self._options.names_tokens_by_id
        offset = choice.offset
        if scores is None:
            text = self._echoes[prompt].first_token
            choice.offset += _characters({"decoded_token": text})
            return (f"token_id:{self._prompts[prompt][0]}" if by_id else text), None, None, offset
        top = {name_of(token_id, entry, by_id): logprob_of(entry) for token_id, entry in scores.items()}
        token_id, own = next(iter(scores.items()))
        choice.offset += _characters(own)
        return name_of(token_id, own, by_id), logprob_of(own), top, offset


def _characters(entry: Json) -> int:
    """How many characters start in this token."""
    if "bytes" in entry:
        return sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
    return len(entry["decoded_token"])


def _describe(index: int, text: str, update: Update, lists: dict[str, Any]) -> Json:
    logprobs = {name: lists.pop(name) for name in _COLUMNS} if _COLUMNS[0] in lists else None
    choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}
    if update.finish_reason:
        choice["stop_reason"] = update.stop_reason
    return choice | lists
