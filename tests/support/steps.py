"""Steps built by hand, to call operators and graphs without a runner."""

from dataclasses import fields
from itertools import accumulate

import torch

from npu_runtime.step import EVERY_OPTION, Purpose, SamplingBatch, Step


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attention_step(query_lens, context_lens, block_table, block_size):
    spans = [
        range(context - queries, context) for queries, context in zip(query_lens, context_lens, strict=True)
    ]
    rows = zip(block_table, spans, strict=True)
    slots = [blocks[at // block_size] * block_size + at % block_size for blocks, span in rows for at in span]
    ends = tuple(accumulate(query_lens))
    return Step(
        purpose=Purpose.SERVE,
        depth=0,
        token_ids=ints([0] * ends[-1]),
        next_token_ids=None,
        positions=ints([at for span in spans for at in span]),
        slots=ints(slots),
        active=ints([1] * ends[-1]),
        query_ends=ints(ends),
        query_lens=ints(query_lens),
        last_rows=ints(ends) - 1,
        context_lens=ints(context_lens),
        block_table=ints(block_table),
        state_slots=ints(range(len(ends))),
        row_slots=ints(range(len(ends))),
        history_places=None,
        draft_passes=(),
        sampling=None,
        peer_tokens=ends[-1],
        host_query_ends=ends,
        host_context_lens=tuple(context_lens),
        host_block_table=ints(block_table).numpy(),
    )


def sampling_batch(rows, vocab_size, history=(0,), banned=(), biases=None, max_logprobs=5, **settings):
    """Every row has the same history, bans and biases. A setting is one value, or one for each row."""
    biases = biases or {}
    integers = {
        "num_biases": len(biases),
        "seats": list(range(rows)),
        "ban_rows": list(range(rows)),
        "lengths": len(history),
        "prompt_lens": len(history),
        "ban_until": 0,
        "top_k": vocab_size,
        "num_logprobs": -1,
    }
    floats = {
        "temperature": 1,
        "top_p": 1,
        "min_p": 0,
        "repetition": 1,
        "presence": 0,
        "frequency": 0,
        "uniform": 0,
    }
    assert settings.keys() <= {field.name for field in fields(SamplingBatch)}
    tensors = {
        name: torch.as_tensor(settings.get(name, default), dtype=dtype).expand(rows).contiguous()
        for defaults, dtype in ((integers, torch.int32), (floats, torch.float32))
        for name, default in defaults.items()
    }
    bans = torch.zeros(rows, vocab_size, dtype=torch.bool)
    bans[:, list(banned)] = True
    return SamplingBatch(
        **tensors,
        history=ints([[*history, 0]] * rows),
        banned=bans,
        bias_ids=ints([[*biases, 0]] * rows),
        biases=torch.tensor([[*biases.values(), 50.0]] * rows),
        max_logprobs=max_logprobs,
        options=EVERY_OPTION,
        longest=len(history),
    )
