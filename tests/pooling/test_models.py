"""Embedders and rerankers compute what `transformers` does, whatever else is in their step."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from npu_runtime import NpuError, PoolingParams
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.platforms.operators import POOLING_OPERATOR_NAMES
from tests.support import checkpoints, pooling
from tests.support.pooling import random_texts


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("name", pooling.VARIANTS)
def test_outputs_agree_with_transformers(tiny_pooling, load_pooling, name, platform):
    pooling.check_outputs(load_pooling(name, platform=platform), tiny_pooling(name), name, 1e-4)


@pytest.mark.parametrize(
    ("name", "keys", "tolerance"),
    [
        ("bert", {"dtype": "bfloat16"}, 2e-2),
        ("qwen3", {"dtype": "float16"}, 5e-3),
        ("bert", {"quantization": "int8"}, 3e-2),
        *(("bert", {"fallback_operators": [name]}, 1e-4) for name in (*POOLING_OPERATOR_NAMES, "linear")),
    ],
)
def test_other_formats_and_fallbacks(tiny_pooling, load_pooling, name, keys, tolerance):
    pooling.check_outputs(load_pooling(name, **keys), tiny_pooling(name), name, tolerance)


def test_4_bit_weights_keep_a_vectors_direction(tiny_pooling, load_pooling):
    texts = random_texts(1, 3, 17, 40)
    vectors = load_pooling("qwen3", quantization="int4").embed(texts)
    assert (vectors * pooling.expected_vectors(tiny_pooling("qwen3"), texts)).sum(1).min() > 0.8


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("bert", {}),
        ("bert", {"quantization": "int8"}),
        ("xlm-roberta", {"dtype": "bfloat16"}),
        ("qwen3", {}),
        ("bert-reranker", {}),
    ],
)
def test_a_text_gives_the_same_bits_in_any_batch(load_pooling, name, keys):
    texts = random_texts(2, 30, 1, 7, 2, 45, 19, 4, 11)
    llm = load_pooling(name, **keys)
    together = pooling.outputs_of(llm, name, texts)
    alone = np.concatenate([pooling.outputs_of(llm, name, [text]) for text in texts])
    assert llm.stats.replayed_steps > 0
    assert np.array_equal(together, alone)
    in_small_steps = load_pooling(name, max_num_batched_tokens=40, enforce_eager=True, **keys)
    assert np.array_equal(pooling.outputs_of(in_small_steps, name, texts[::-1])[::-1], together)
    assert in_small_steps.stats.replayed_steps == 0


def test_threads_get_their_own_vectors(load_pooling):
    llm = load_pooling("bert")
    texts = random_texts(*range(1, 41))
    with ThreadPoolExecutor(16) as threads:
        assert np.array_equal(np.concatenate(list(threads.map(llm.embed, texts))), llm.embed(texts))


def test_requests_share_a_step_and_take_turns_by_priority(load_pooling):
    engine = load_pooling("bert", max_num_seqs=4)._engine
    bulk, single, urgent = (engine.intake.embed(["a fox"] * count, PoolingParams()) for count in (9, 1, 2))
    urgent.priority = 1
    for request in (bulk, single, urgent):
        engine.add(request)
    assert set(engine.step()) == {single, urgent}
    assert bulk.num_done == 1
    engine.remove(bulk)
    assert not engine.has_work
    assert (engine.stats.running, engine.stats.waiting) == (0, 0)


def test_a_text_that_overflows_fails_only_its_request(tiny_pooling, load, tmp_path):
    folder = shutil.copytree(tiny_pooling("bert"), tmp_path / "model")
    checkpoints.edit_tensors(
        folder, lambda tensors: tensors["embeddings.word_embeddings.weight"][300].fill_(np.nan)
    )
    engine = load(folder)._engine
    healthy, broken = (engine.intake.embed(token_ids, PoolingParams()) for token_ids in ([5, 6], [5, 300]))
    engine.add(healthy)
    engine.add(broken)
    assert len(engine.step()) == 2
    assert isinstance(broken.error, NpuError)
    assert np.isfinite(healthy.answer()).all()


@pytest.mark.full
def test_minilm_and_its_reranker(load):
    query = "How many people live in Berlin?"
    documents = [
        "Berlin has 3.7 million inhabitants.",
        "Berlin is known for its museums.",
        "Café, 東京 🙂",
        "a " * 300,
    ]
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    vectors = load(folder).embed(documents, PoolingParams(truncate_prompt_tokens=-1))
    expected = pooling.expected_vectors(folder, documents, truncation=True, max_length=256)
    assert (vectors * expected).sum(1).min() > 0.99999
    folder = model_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    scores = load(folder).score(query, documents)
    np.testing.assert_allclose(scores, pooling.expected_logits(folder, query, documents), atol=1e-3)
    assert scores.argmax() == 0
