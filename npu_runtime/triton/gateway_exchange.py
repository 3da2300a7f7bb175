"""A request of the gateway, whose responses have the form that updates.py describes."""

import json
from dataclasses import dataclass, field
from typing import Any

from npu_runtime.engine.completion import Completion
from npu_runtime.errors import NpuError
from npu_runtime.triton.exchange import Exchange, fields_of
from npu_runtime.triton.tensors import response_of, strings
from npu_runtime.triton.updates import UPDATES_OUTPUT, Acceptance, Update

# The gateway converts a whole line at once, and its other streams wait meanwhile.
_PROMPT_TOKENS_IN_A_LINE = 16

_encode = json.JSONEncoder(separators=(",", ":"), default=fields_of).encode


@dataclass(eq=False)
class GatewayExchange(Exchange):
    lines: list[str] = field(default_factory=list)

    @property
    def defers_errors(self) -> bool:
        return False

    def acknowledge(self, is_alone: bool) -> bool:
        self.lines.append(_encode(Acceptance(self.cancel_handle, is_alone)))
        return True

    def take_response(self, error: NpuError | None = None) -> Any:
        text = "\n".join(self.lines)
        self.lines = []
        return response_of({UPDATES_OUTPUT: strings(text)})

    def _keep(self, output: Completion) -> None:
        # The encoder writes these dicts of dataclasses as `Scores`.
        of_prompt: list[Any] = output.prompt_logprobs or []
        of_answer: list[Any] = output.logprobs or []
        for start in range(0, len(of_prompt), _PROMPT_TOKENS_IN_A_LINE):
            scored = of_prompt[start : start + _PROMPT_TOKENS_IN_A_LINE]
            self.lines.append(_encode(Update(output.index, prompt_logprobs=scored)))
        if output.token_ids or output.finish_reason:
            is_first = output.index == 0 and not self.answers[0].tokens
            update = Update(
                output.index,
                output.text,
                output.token_ids,
                of_answer,
                output.finish_reason,
                output.stop_reason,
                output.num_cached_tokens if is_first else 0,
            )
            self.lines.append(_encode(update))
