"""Embedding and scoring through Triton and the gateway."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from npu_runtime import PoolingParams
from tests.server.harness import COMMAND, PATIENCE, Server, _tensor, wait_for, write_repository
from tests.support.pooling import random_texts

ROOT = Path(__file__).parents[2]
TEXTS = random_texts(3, 20, 1, 8)
# With one text in a step, these take seconds.
MANY = ["a " * 150] * 20_000


@pytest.fixture(scope="module")
def server(tiny_pooling, tmp_path_factory):
    """An embedder scores too, so one model does for all routes."""
    limits = {"max_texts": len(MANY), "max_prompt_bytes": 7 << 20}
    keys = {"model": tiny_pooling("bert"), "platform": "cpu", "max_num_seqs": 1, "request_limits": limits}
    folder = write_repository(tmp_path_factory.mktemp("pooling"), embedder=keys)
    with Server("--model-repository", folder, openai=True) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def embedder(load_pooling):
    return load_pooling("bert")


@pytest.fixture(scope="module")
def scores(embedder):
    return embedder.score("a fox", TEXTS)


def ask(server, path, model, **body):
    status, answer = server.ask_gateway(path, {"model": model, **body})
    return status, json.loads(answer)


def test_the_vllm_backends_request(server, stream, embedder):
    request = json.dumps({"input": TEXTS[0], "pooling_params": {"dimensions": [8]}})
    flags = {"return_num_input_tokens": True, "return_num_output_tokens": True, "stream": True}
    (response,) = stream.ask(
        "", model="embedder", embedding_request=request, sampling_parameters={"top_p": 1}, **flags
    )
    assert (
        json.loads(response.outputs["text_output"])
        == embedder.embed(TEXTS[0], PoolingParams(dimensions=8))[0].tolist()
    )
    assert response.outputs["num_input_tokens"] == len(embedder._engine.tokenizer.encode(TEXTS[0]))
    assert response.outputs["num_output_tokens"] == 0
    status, answer = server.generate({"embedding_request": json.dumps({"input": [0, 7, 2]})}, "embedder")
    assert (status, json.loads(answer["text_output"])) == (200, embedder.embed([0, 7, 2])[0].tolist())
    assert "embedding_request" in server.output


def test_float_tensors(server, stream, embedder, scores):
    request = json.dumps({"input": TEXTS})
    (response,) = stream.ask(None, model="embedder", embedding_request=request, return_embedding=True)
    assert response.outputs == {"embedding": embedder.embed(TEXTS).ravel().tolist()}
    request = json.dumps({"query": "a fox", "documents": TEXTS})
    (response,) = stream.ask(None, model="embedder", score_request=request)
    assert response.outputs == {"score": scores.tolist()}
    wait_for(lambda: server.metric("vllm:prompt_tokens_total", "embedder") > 0)
    assert server.metric("vllm:e2e_request_latency_seconds_count", "embedder") > 0


@pytest.mark.full
def test_a_reranker_that_is_not_decoupled_takes_plain_calls(tiny_pooling, load_pooling, tmp_path):
    folder = write_repository(tmp_path, reranker={"model": tiny_pooling("bert-reranker"), "platform": "cpu"})
    with (folder / "reranker" / "config.pbtxt").open("a") as config:
        config.write("model_transaction_policy { decoupled: false }\n")
    inputs = [_tensor("score_request", json.dumps({"query": "a fox", "documents": TEXTS}))]
    with Server("--model-repository", folder) as server:
        server.wait_until_ready()
        with triton.InferenceServerClient(server.address("grpc")) as client:
            with pytest.raises(triton.InferenceServerException, match="is a reranker"):
                client.infer("reranker", [_tensor("embedding_request", '{"input": "a"}')])
            scores = client.infer("reranker", inputs).as_numpy("score")
    assert np.array_equal(scores, load_pooling("bert-reranker").score("a fox", TEXTS))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": "a"}, "[UNSUPPORTED] Error generating stream: this model embeds"),
        ({"embedding_request": "{"}, "not valid JSON"),
        ({"embedding_request": '{"inputs": "a"}'}, "'input' is required"),
        ({"embedding_request": '{"input": []}'}, "is empty"),
        ({"embedding_request": '{"input": "a"}', "parameters": {"lora_name": "x"}}, "'lora_name'"),
        ({"embedding_request": json.dumps({"input": ["a"] * (len(MANY) + 1)})}, "'max_texts'"),
        (
            {"score_request": json.dumps({"query": "a" * 1000, "documents": ["a"] * 9000})},
            "'max_prompt_bytes'",
        ),
    ],
    ids=range(7),
)
def test_triton_refuses(stream, inputs, message):
    (response,) = stream.ask(**{"text": None, **inputs}, model="embedder", return_error_code=True)
    assert message in response.error


def test_openais_client(server, embedder):
    create = server.openai().embeddings.create
    for keys in ({}, {"encoding_format": "float"}, {"dimensions": 8, "user": "a"}):
        answer = create(model="embedder", input=TEXTS, **keys)
        expected = embedder.embed(TEXTS, PoolingParams(dimensions=keys.get("dimensions")))
        assert np.array_equal(np.array([each.embedding for each in answer.data], np.float32), expected)
    assert answer.usage.total_tokens == sum(len(embedder._engine.tokenizer.encode(text)) for text in TEXTS)
    # This answer is written in several parts.
    answer = create(model="embedder", input=[[0, 7, 2]] * 400, encoding_format="float")
    assert [each.index for each in answer.data] == list(range(400))
    assert ask(server, "/tokenize", "embedder", prompt="a fox")[1]["count"] == 4


def test_other_clients_names_for_the_parameters(server, embedder):
    _, answer = ask(
        server, "/v1/embeddings", "embedder", input="a fox", output_dimension=8, normalize_embeddings=False
    )
    expected = embedder.embed("a fox", PoolingParams(dimensions=8, use_activation=False))
    assert np.array_equal(np.float32(answer["data"][0]["embedding"]), expected[0])


def test_rerank_and_score(server, scores):
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    status, answer = ask(server, "/v2/rerank", "embedder", query="a fox", documents=documents, top_n=3)
    assert status == 200
    best = np.argsort(-scores)[:3]
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
        (i, TEXTS[i]) for i in best
    ]
    assert np.array_equal(np.float32([each["relevance_score"] for each in answer["results"]]), scores[best])
    for body in ({"text_1": "a fox", "text_2": TEXTS}, {"queries": ["a fox"] * 4, "documents": TEXTS}):
        data = ask(server, "/v1/score", "embedder", **body)[1]["data"]
        assert np.array_equal(np.float32([each["score"] for each in data]), scores)


@pytest.mark.parametrize(
    ("path", "model", "body", "message"),
    [
        ("/v1/embeddings", "embedder", {"input": "a " * 300}, "maximum context length is 200"),
        ("/v1/embeddings", "embedder", {"input": "\ud800"}, "UTF-8"),
        ("/v1/embeddings", "embedder", {"input": "a", "dimension": 8}, "'dimensions'"),
        ("/v1/embeddings", "embedder", {"input": "a", "embed_dtype": "float16"}, "'embed_dtype'"),
        ("/v1/embeddings", "embedder", {"input": "a", "normalize": True, "use_activation": False}, "names"),
        ("/v1/embeddings", "embedder", {"messages": [{"role": "user", "content": "a"}]}, "another route"),
        ("/v1/embeddings", "embedder", {"input": "a", "dimensions": np.nan}, "cannot be nan"),
        ("/v1/embeddings", "embedder", {"input": "a", "precision": "int8"}, "'precision'"),
        ("/v1/embeddings", "embedder", {"input": "a", "task": "clustering"}, "choose from query"),
        ("/v1/completions", "embedder", {"prompt": "a"}, "cannot generate"),
        ("/v1/rerank", "embedder", {"query": "a", "documents": [{"image": "x"}]}, "list of texts"),
        ("/v1/score", "embedder", {"text_1": "a"}, "exactly one of"),
        ("/v1/embeddings", "embedder", {"input": "a", "lora_name": "x"}, "'lora_name'"),
        ("/v1/rerank", "embedder", {"query": "a", "documents": ["b"], "lora_name": "x"}, "'lora_name'"),
        ("/v1/score", "embedder", {"text_1": "a", "text_2": "b", "lora_name": "x"}, "'lora_name'"),
    ],
)
def test_the_gateway_refuses(server, path, model, body, message):
    status, answer = ask(server, path, model, **body)
    assert status == 400
    assert message in answer["error"]["message"]


@pytest.mark.full
def test_a_long_list_holds_up_no_text_and_ends_with_its_connection(server, embedder):
    body = json.dumps({"model": "embedder", "input": MANY}).encode()
    with socket.create_connection(("127.0.0.1", server.ports["openai"])) as connection:
        connection.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_for(lambda: server.metric("vllm:num_requests_running", "embedder") == 1)
        assert ask(server, "/v1/embeddings", "embedder", input="a fox")[0] == 200
    failures = "npu:request_failure_total"
    wait_for(
        lambda: any(
            count for labels, count in server.series(failures, "embedder") if labels["reason"] == "cancelled"
        )
    )
    wait_for(lambda: server.metric("vllm:num_requests_running", "embedder") == 0)
    assert server.metric("npu:eager_steps_total", "embedder") < len(MANY)


@pytest.mark.full
def test_the_retrieval_ensemble_and_the_client_example_on_real_weights(smollm, tmp_path):
    (tmp_path / "model.json").write_text(
        json.dumps({"model": str(smollm), "max_model_len": 512, "max_num_seqs": 1})
    )
    subprocess.run([COMMAND, "init", tmp_path / "models", tmp_path / "model.json"], check=True)
    shutil.copytree(ROOT / "examples" / "retrieval", tmp_path / "models", dirs_exist_ok=True)
    with Server("--model-repository", tmp_path / "models", openai=True) as server:
        server.wait_until_ready()
        request = {
            "question": "Who built the lighthouse?",
            "parameters": {"temperature": 0, "max_tokens": 40},
        }
        assert "Lindqvist" in server.generate(request, "retrieval")[1]["text_output"]
        example = [
            sys.executable,
            ROOT / "client_examples" / "embed_and_rank.py",
            "--url",
            server.address("openai"),
        ]
        texts = ["Where is the Eiffel Tower?", "Cats sleep a lot.", "The Eiffel Tower stands in Paris."]
        for flags in (["--model=embedder"], ["--model=reranker", "--rerank"]):
            lines = subprocess.check_output(
                [*example, *flags, *texts], text=True, timeout=PATIENCE
            ).splitlines()
            assert [line.split(maxsplit=1)[1] for line in lines] == [texts[2], texts[1]]
        status, answer = ask(server, "/v1/embeddings", "llm", input="a")
        assert (status, answer["error"]["code"]) == (400, "unsupported")
