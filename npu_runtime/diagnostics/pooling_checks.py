"""Checks of a loaded model that embeds or scores: its graphs against eager steps, and its speed."""

import time

import numpy as np

from npu_runtime.pooling.engine import PoolingEngine
from npu_runtime.runner.text_buffers import Text

# A padded matmul may round differently. A stale length or address does far more.
_TOLERANCE = 0.05
_TEXT = "The quick brown fox jumps over the lazy dog, and then "
_STEP_SIZES = (5, 12, 27, 50, 100, 200, 400)
_TIMED_LENGTH = 32
_TIMED_STEPS = 4


def compare_graphs_with_eager(engine: PoolingEngine) -> tuple[bool, str]:
    """Each size runs twice with other texts, so that a graph which is captured on demand is also replayed."""
    runner = engine.runner
    errors = []
    for size in _STEP_SIZES:
        for turn in range(2):
            texts = _texts_of(engine, size, count=3, skipped=turn)
            before = runner.replayed_steps
            replayed = runner.run(texts).copy()
            if runner.replayed_steps > before:
                eager = runner.run(texts, uses_graphs=False)
                # A score near zero has no scale of its own.
                errors.append(np.linalg.norm(replayed - eager) / max(float(np.linalg.norm(eager)), 1))
    if not errors:
        return True, "skipped, since graphs are off"
    worst = float(np.max(errors))
    return worst <= _TOLERANCE, f"the worst of {len(errors)} steps differs by {worst:.1e}"


def measure_pooling_speed(engine: PoolingEngine) -> tuple[bool, str]:
    def rate(count: int) -> float:
        texts = _texts_of(engine, count * _TIMED_LENGTH, count, skipped=0)
        engine.runner.run(texts)
        started = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            engine.runner.run(texts)
        return _TIMED_STEPS * sum(len(text.token_ids) for text in texts) / (time.perf_counter() - started)

    return True, f"{rate(1):.0f} tokens/s with one text in a step, {rate(engine.seats):.0f} in a full step"


def _texts_of(engine: PoolingEngine, tokens: int, count: int, skipped: int) -> list[Text]:
    """As many of the tokens and texts as the engine's limits allow."""
    limits = engine.runner.limits
    length = min(max(tokens // count, 1), limits.max_model_len, limits.max_num_batched_tokens)
    count = min(count, limits.max_num_seqs, limits.max_num_batched_tokens // length)
    words = np.array(engine.tokenizer.encode(_TEXT), np.int32)
    return [Text(np.resize(np.roll(words, index + skipped), length)) for index in range(count)]
