"""The model's tokens as llguidance sees them.

llguidance takes an added token such as `<tool_call>` for a symbol that matches no text. Here every token but
the ends of a sequence is the text that it decodes to. So a grammar holds for the text of an answer, whichever
tokens spell it, and whatever reads that text sees the same markers as the grammar did.
"""

from collections.abc import Collection, Mapping

import llguidance

from npu_runtime.sampling.matcher import token_set


class Vocabulary:
    def __init__(
        self,
        tokenizer_json: str,
        size: int,
        eos_token_ids: list[int],
        added_tokens: Mapping[str, int],
        special_ids: Collection[int],
    ) -> None:
        self.added_tokens = added_tokens
        # The set of tokens that an answer's text leaves out. A grammar must not count on their text.
        self.special = token_set(set(special_ids) - set(eos_token_ids))
        self._special_ids = special_ids
        self._original = llguidance.LLTokenizer(tokenizer_json, size, eos_token_ids or None, slices=[])
        ends = self._original.eos_tokens
        # Those tokens pad the vocabulary to the model's size.
        symbols = set(filter(self._original.is_special_token, range(size))) - set(added_tokens.values())
        self._symbols = symbols.union(ends)

        # llguidance reads these four attributes, and calls the object to tokenize.
        self.tokens = [self._original.decode_bytes([token_id]) for token_id in range(size)]
        self.special_token_ids = sorted(self._symbols)
        self.eos_token_id = ends[0]
        self.bos_token_id = None
        self.as_text = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes a text that a grammar forces. Ordinary tokens spell what looks like a special token."""
        token_ids = []
        for token_id in self._original.tokenize_bytes(text):
            if token_id in self._special_ids or token_id in self._symbols:
                token_ids += self._original.greedy_tokenize(self.tokens[token_id].decode())
            else:
                token_ids.append(token_id)
        return token_ids
