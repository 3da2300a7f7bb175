"""A chat of several turns, in which each prompt leaves the one before a little ahead of its end."""

import random

from npu_runtime import SamplingParams

# As in Qwen3.5's template, a prompt ends in a part that the history leaves out.
THINKING_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}<assistant>\n<think>\n"
)
# In the tiny tokenizer, each of these is one token.
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def letters(count, seed):
    return "".join(random.Random(seed).choices(_LETTERS, k=count))


def hold_chat(llm, system_tokens, message_tokens, answer_tokens, turns, **sampling):
    """Returns each turn's prompt and answer. Fails if a later turn recomputes more than it has to."""
    encode = llm._engine.tokenizer.encode
    block_size = llm._engine.runner.limits.block_size
    params = chat_params(llm, answer_tokens, **sampling)
    messages = [{"role": "system", "content": letters(system_tokens, seed=-1)}]
    prompts, answers = [], []
    for turn in range(turns):
        messages.append({"role": "user", "content": letters(message_tokens, seed=turn)})
        prompts.append(encode(llm.chat_prompt(messages)))
        hits = llm.stats.prefix_hit_tokens
        answers += llm.generate(prompts[-1:], params)
        if turn:
            recomputed = len(prompts[-1]) - (llm.stats.prefix_hit_tokens - hits)
            # A prompt grows by the last answer and the new message.
            assert recomputed <= len(prompts[-1]) - len(prompts[-2]) + 2 * block_size
        messages.append({"role": "assistant", "content": answers[-1].text})
    return prompts, answers


def chat_params(llm, answer_tokens, **sampling):
    """A bias keeps the answer in letters, so that its text reads back as the same tokens."""
    bias = dict.fromkeys(llm._engine.tokenizer.encode(_LETTERS), 50)
    return SamplingParams(
        **{"temperature": 0, "max_tokens": answer_tokens, "logprobs": 2, "logit_bias": bias} | sampling
    )
