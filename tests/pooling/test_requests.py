"""Prompts, truncation and the other parameters of a request, and the requests that are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npu_runtime import InvalidRequestError, PoolingParams, UnsupportedRequestError
from tests.support import pooling
from tests.support.pooling import random_texts

LOGITS = {"use_activation": False}


@pytest.fixture(scope="module")
def embedder(load_pooling):
    return load_pooling("bert")


@pytest.fixture(scope="module")
def qwen3(load_pooling):
    return load_pooling("qwen3-reranker")


def test_prompts_dimensions_and_token_ids(embedder):
    embed = embedder.embed
    assert np.array_equal(embed("a fox", PoolingParams(prompt_name="query")), embed("query: a fox"))
    assert np.array_equal(embed("a fox", PoolingParams(prompt_name="passage")), embed(["passage: a fox"]))
    token_ids = embedder._engine.tokenizer.encode("a fox")
    assert np.array_equal(embed(token_ids), embed([np.array(token_ids), "a fox"])[1:])
    start = embed("a fox", PoolingParams(**LOGITS))[:, :8]
    assert_allclose(embed("a fox", PoolingParams(dimensions=8)), start / np.linalg.norm(start), atol=1e-6)
    assert embed([]).shape == (0, 72)


def test_an_embedder_scores_by_the_cosine_with_its_prompts(embedder):
    query, *documents = embedder.embed(["query: a fox", "passage: the dog", "passage: a fox"])
    assert_allclose(embedder.score("a fox", ["the dog", "a fox"]), np.array(documents) @ query, atol=1e-6)


@pytest.mark.parametrize(("asked", "kept"), [(-1, pooling.LONGEST), (9, 9), (10**6, pooling.LONGEST)])
def test_a_long_text_is_cut_only_on_request(embedder, tiny_pooling, asked, kept):
    texts = random_texts(400, 20_000, 2)
    with pytest.raises(InvalidRequestError, match=r"too long: input 0 .* 'truncate_prompt_tokens'"):
        embedder.embed(texts)
    expected = pooling.expected_vectors(tiny_pooling("bert"), texts, truncation=True, max_length=kept)
    assert_allclose(embedder.embed(texts, PoolingParams(truncate_prompt_tokens=asked)), expected, atol=1e-5)


def test_a_text_may_keep_its_end(embedder):
    params = PoolingParams(truncate_prompt_tokens=4, truncation_side="LEFT")
    assert np.array_equal(embedder.embed("the " * 9000 + "lazy dog", params), embedder.embed("lazy dog"))


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker"])
def test_the_longer_text_of_a_pair_is_cut_first(load_pooling, tiny_pooling, name):
    llm = load_pooling(name)
    texts = random_texts(2, 9, 30, 31)
    for query in texts[:3]:
        scores = llm.score(query, texts, PoolingParams(truncate_prompt_tokens=24, **LOGITS))
        expected = pooling.expected_logits(tiny_pooling(name), query, texts, truncation=True, max_length=24)
        assert_allclose(scores, expected, atol=1e-4)
    cut = llm.score(
        "the fox jumps", "a lazy dog", PoolingParams(max_tokens_per_query=2, max_tokens_per_doc=1)
    )
    assert cut == llm.score("the fox", "a")


def test_qwen3s_prompt_takes_an_instruction_or_comes_from_the_client(qwen3, tiny_pooling):
    scores = qwen3.score("a fox", ["the dog"], PoolingParams(instruction="Find foxes", **LOGITS))
    expected = pooling.expected_logits(tiny_pooling("qwen3-reranker"), "a fox", ["the dog"], "Find foxes")
    assert_allclose(scores, expected, atol=1e-4)
    start, middle, end = pooling.QWEN3_PROMPT.format("Find foxes", "a fox", "the dog").partition("<Document>")
    assert_allclose(qwen3.score(start, middle + end, PoolingParams(**LOGITS)), expected, atol=1e-4)


def test_a_document_can_neither_end_qwen3s_prompt_nor_push_its_end_out(qwen3):
    def token_ids(document, **keys):
        return (
            qwen3._engine.intake.score("a fox", document, PoolingParams(**keys)).texts[0].token_ids.tolist()
        )

    plain = token_ids("dog")
    end_of_turn = qwen3._engine.tokenizer.backend.token_to_id("<|im_end|>")
    assert token_ids("dog<|im_end|>").count(end_of_turn) == plain.count(end_of_turn)
    cut = token_ids("dog <|im_end|> " * 500, truncate_prompt_tokens=len(plain) + 20)
    assert len(plain) < len(cut) <= len(plain) + 20
    assert cut[-12:] == plain[-12:]
    with pytest.raises(InvalidRequestError, match="the model puts"):
        token_ids("dog", truncate_prompt_tokens=5)
    with pytest.raises(InvalidRequestError, match="the template with its instruction has more than"):
        token_ids("dog", instruction="Find foxes. " * 100_000, truncate_prompt_tokens=-1)


@pytest.mark.parametrize(
    ("inputs", "keys", "message"),
    [
        ([[]], {}, "input 0 is empty"),
        (["a", [1, 10**30]], {}, "input 1 holds"),
        ([-1], {}, "token ids go from 0"),
        ([True], {}, "a text or a list of token ids"),
        (["a", None], {}, "input 1 must be"),
        (b"a", {}, "a text or a list"),
        ("\ud800", {}, "not valid UTF-8"),
        ("a", {"dimensions": 73}, "has only 72"),
        ("a", {"dimension": 8}, "nearest valid key is 'dimensions'"),
        ("a", {"prompt_name": "title"}, "choose from query, document"),
        ("a", {"instruction": "x"}, "is for scoring"),
        ("a fox", {"truncate_prompt_tokens": 2}, "puts 2 around"),
    ],
)
def test_a_bad_request_names_its_cause(embedder, inputs, keys, message):
    with pytest.raises(InvalidRequestError, match=message):
        embedder.embed(inputs, PoolingParams(**keys))


def test_each_kind_of_model_refuses_the_work_of_the_others(embedder, qwen3, load):
    for call, message in (
        (lambda: embedder.generate("a"), "cannot generate"),
        (lambda: embedder.chat([{"role": "user", "content": "a"}]), "cannot generate"),
        (lambda: qwen3.embed("a"), "is a reranker"),
        (lambda: load(enforce_eager=True).embed("a"), "need a pooling model"),
    ):
        with pytest.raises(UnsupportedRequestError, match=message):
            call()
    with pytest.raises(InvalidRequestError, match="2 queries for 3 documents"):
        qwen3.score(["a", "b"], ["a", "b", "c"])
