"""Writes a query and a document into the prompt of a reranker that is a decoder."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from npu_runtime.chat.escapes import BREAK, ControlTokens, Escaper
from npu_runtime.chat.template import ChatTemplate, TemplateFailedError
from npu_runtime.config import EngineConfig
from npu_runtime.engine.selective_encoder import SelectiveEncoder
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.pooling.params import PoolingParams
from npu_runtime.pooling.recipe import Recipe
from npu_runtime.pooling.texts import TextEncoder, cut_text, share_room
from npu_runtime.runner.text_buffers import Text
from npu_runtime.validation import check_utf8

_QWEN3_TURN = "<|im_start|>"
# The prompt that Qwen3-Reranker was trained on.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ instruction or 'Given a web search query, retrieve relevant passages that answer the "
    "query' }}\n<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class PairTemplate:
    """As in vLLM, the template gets two messages, whose roles are `query` and `document`."""

    def __init__(
        self, source: str, config: EngineConfig, recipe: Recipe, tokenizer: Tokenizer, encoder: TextEncoder
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._is_chosen = bool(config.chat_template)
        self._variables = recipe.template_variables | _with_instruction(recipe.default_prompt, {})
        self._variables |= _with_instruction("", config.default_chat_template_kwargs)
        added = {} if config.special_tokens_in_messages else tokenizer.added_tokens
        self._spellings = {
            text for text, is_special in added.items() if len(text) > 1 and (is_special or text in source)
        }
        self._tokens = ControlTokens(self._spellings)
        self._escaper = Escaper(self._tokens, self._tokens, sys.maxsize)
        try:
            self._template = ChatTemplate(source, tokenizer.named_tokens)
            sample = self._render(f"query{BREAK}", f"document{BREAK}", self._variables)
        except (TemplateFailedError, InvalidRequestError) as cause:
            raise ConfigError(f"the reranker's template does not work: {cause}") from None
        if not (f"query{BREAK}" in sample and f"document{BREAK}" in sample):
            raise ConfigError(
                "a reranker's template must write the messages with the roles query and document"
            )

    @classmethod
    def of(
        cls, config: EngineConfig, recipe: Recipe, tokenizer: Tokenizer, encoder: TextEncoder
    ) -> "PairTemplate | None":
        """None for a reranker whose tokenizer joins the two texts."""
        source = None
        if config.chat_template or recipe.has_saved_template:
            source = tokenizer.chat_templates.get("default")
        if source is None and recipe.is_qwen3_reranker:
            source = _QWEN3_TEMPLATE
        return None if source is None else cls(source, config, recipe, tokenizer, encoder)

    def was_applied_by_client(self, queries: Sequence[str]) -> bool:
        """vLLM has no template for Qwen3 by default, so its clients write the prompt themselves."""
        return not self._is_chosen and all(query.startswith(_QWEN3_TURN) for query in queries)

    def encode(
        self, queries: Sequence[str], documents: Sequence[str], prompt: str, params: PoolingParams
    ) -> list[Text]:
        """There is one query, or one for each document."""
        encoder = self._encoder
        self._tokenizer.check_template_variables(params.chat_template_kwargs)
        given = _with_instruction(params.instruction or prompt, params.chat_template_kwargs)
        variables = self._variables | self._escaper.value(given)
        if given:
            # No cut shortens the variables, so huge ones are refused before any pair is tokenized.
            encoder.refuse_overlong(self._render("", "", variables), "the template with its instruction")
        queries = list(encoder.shortened(queries, params.max_tokens_per_query, params.truncation_side))
        documents = list(encoder.shortened(documents, params.max_tokens_per_doc, params.truncation_side))
        pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
        prompts = [self._render(query, document, variables) for query, document in pairs]
        unescaped = encoder.tokenize(each for each in prompts if BREAK not in each)
        texts = []
        for index, written in enumerate(prompts):
            token_ids = self._tokenize(written) if BREAK in written else next(unescaped)
            texts.append(encoder.text_of(self._fit(token_ids, pairs[index], index, variables, params), index))
        return texts

    def _fit(
        self,
        token_ids: list[int],
        pair: Sequence[str],
        index: int,
        variables: dict[str, Any],
        params: PoolingParams,
    ) -> list[int]:
        """Cuts the two texts, and never the template's own words. Tokens may merge anew, so it may repeat."""
        encoder = self._encoder
        while encoder.room(len(token_ids), 0, index, params) < len(token_ids):
            spans = [encoder.spans(text) for text in pair]
            own = len(spans[0]) + len(spans[1])
            fixed = len(self._tokenize(self._render("", "", variables)))
            room = encoder.room(len(token_ids), fixed, index, params)
            # A special token that a client typed is one span, but several tokens of the prompt.
            kept = min(own * room // (len(token_ids) - fixed), own - 1)
            shares = share_room(len(spans[0]), len(spans[1]), max(kept, 0))
            shorter = [
                cut_text(*each, params.truncation_side) for each in zip(pair, spans, shares, strict=True)
            ]
            pair = ["", ""] if shorter == list(pair) else shorter
            token_ids = self._tokenize(self._render(pair[0], pair[1], variables))
        return token_ids

    def _render(self, query: str, document: str, variables: dict[str, Any]) -> str:
        # The templates that sentence-transformers saves read the instruction from a system message.
        system = (
            [{"role": "system", "content": variables["instruction"]}] if "instruction" in variables else []
        )
        messages = [
            *system,
            {"role": "query", "content": self._escaper.text(query)},
            {"role": "document", "content": self._escaper.text(document)},
        ]
        try:
            return check_utf8(self._template.render({**variables, "messages": messages}), "the instruction")
        except TemplateFailedError as cause:
            raise InvalidRequestError(f"the reranker's template refused the texts: {cause}") from None

    def _tokenize(self, prompt: str) -> list[int]:
        if BREAK in prompt:
            return self._selective_encoder.encode(self._tokens.split(prompt))
        return next(self._encoder.tokenize([prompt]))

    @cached_property
    def _selective_encoder(self) -> SelectiveEncoder:
        return self._tokenizer.selective_encoder(self._spellings)


def _with_instruction(instruction: str, variables: dict[str, Any]) -> dict[str, Any]:
    """The variables outrank `instruction`. vLLM's template for Qwen3 also knows it as `instruct`."""
    chosen = variables.get("instruction") or variables.get("instruct") or instruction
    others = {name: value for name, value in variables.items() if name != "instruction"}
    return others | {"instruction": chosen} if chosen else others
