"""A tiny Llama that recites whatever answer its prompt holds, whichever tokens it is allowed to write.

Each token has a twin, a private character that stands for it in a message. The one attention head looks back
exactly DISTANCE places, and the logits prefer the token whose twin it finds there.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

DISTANCE = 1500
_WIDTH = 64
_BITS = 11
_FIRST_TWIN = 0xF0000


class Reciter:
    def __init__(self, folder, template, special, added, ends, corpus):
        """`ends` are the special tokens that end a turn. Ordinary tokens are learnt from `corpus`."""
        self._tokenizer = _train_tokenizer(corpus, special=[*ends, *special], added=added)
        self._end = self._tokenizer.token_to_id(ends[0])
        size = self._tokenizer.get_vocab_size()
        self._tokenizer.add_tokens([chr(_FIRST_TWIN + token_id) for token_id in range(size)])
        PreTrainedTokenizerFast(
            tokenizer_object=self._tokenizer, bos_token="<s>", eos_token=ends[0], chat_template=template
        ).save_pretrained(folder)
        _make_model(size, [self._tokenizer.token_to_id(end) for end in ends]).save_pretrained(folder)

    def script(self, pieces, length=0):
        """The twins of an answer, filled up to `length` with those of its end. No token spans two pieces."""
        encodings = self._tokenizer.encode_batch(pieces, add_special_tokens=False)
        token_ids = [token_id for encoding in encodings for token_id in encoding.ids]
        token_ids += [self._end] * max(length - len(token_ids), 1)
        return "".join(chr(_FIRST_TWIN + token_id) for token_id in token_ids)

    def aligned_script(self, pieces, tokenize):
        """`tokenize` returns the prompt that holds a script. This script begins DISTANCE before its end."""
        script = self.script(pieces)
        prompt = tokenize(script)
        missing = DISTANCE - len(prompt) + prompt.index(self._tokenizer.token_to_id(script[0]))
        assert missing >= 0
        return self.script(pieces, len(script) + missing)


def _train_tokenizer(corpus, special, added):
    tokenizer = Tokenizer(models.BPE())
    # Words are not kept apart, so that tokens straddle the parts of a call, as `"}}` does in real models.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(["<s>", *special])
    tokenizer.add_tokens(added)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


@torch.no_grad()
def _make_model(size, end_ids):
    config = LlamaConfig(
        vocab_size=2 * size,
        hidden_size=_WIDTH,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4 * DISTANCE,
        bos_token_id=None,
        eos_token_id=end_ids,
    )
    model = LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    # The hidden state is a constant, the bits of the token's own id, and those that the head has found.
    own = slice(1, 1 + _BITS)
    found = slice(1 + _BITS, 1 + 2 * _BITS)
    bits = (torch.arange(size)[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1
    embeddings = model.model.embed_tokens.weight
    embeddings[:, 0] = 1
    embeddings[:, own] = bits.repeat(2, 1)
    attention = model.model.layers[0].self_attn
    # RoPE turns the query onto the key at the wanted distance, and at no other.
    angles = model.model.rotary_emb.inv_freq * (1 - DISTANCE)
    attention.q_proj.weight[:, 0] = 30 * torch.cat([angles.cos(), angles.sin()])
    attention.k_proj.weight[: _WIDTH // 2, 0] = 1
    attention.v_proj.weight[own, own] = torch.eye(_BITS)
    attention.o_proj.weight[found, own] = torch.eye(_BITS)
    model.lm_head.weight[:size, found] = 10 * bits
    return model
