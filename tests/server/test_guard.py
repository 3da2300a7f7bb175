"""Requests that would crash or freeze Triton 24.10, sent to the ports that `serve` opens."""

import gzip
import json
import socket
import struct
import time
import zlib
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2

from tests.server.harness import GREEDY, PROMPT, paused, text_of, wait_for
from tests.server.wire import JSON, Http2, call, connect, frame, grpc_message, head_of, post_of, read_response

GENERATE = "/v2/models/reasoner/generate"
REQUEST = {"text_input": PROMPT, "parameters": GREEDY | {"max_tokens": 2}}
FORM = "application/x-www-form-urlencoded"
LIMIT = 64 << 20


@pytest.fixture(scope="module")
def answer(server):
    status, body = server.generate(REQUEST, "reasoner")
    assert status == 200
    return body


def padded(size):
    return json.dumps(REQUEST).encode().ljust(size)


def error_of(response):
    status, body = response
    return status, json.loads(body)["error"]


@pytest.mark.parametrize("label", [FORM, f"{FORM.upper()}; charset=utf-8"])
def test_a_large_body_labelled_as_a_form_is_answered(server, answer, label):
    status, body = call(server, GENERATE, padded(6 << 20), {"content-TYPE": label})
    assert (status, json.loads(body)) == (200, answer)


def test_the_metrics_port_survives_a_large_form(server):
    assert call(server, "/metrics", padded(6 << 20), {"Content-Type": FORM}, "metrics")[0] == 405
    assert call(server, "/metrics", service="metrics")[0] == 200


@pytest.mark.parametrize("count", [3000, pytest.param(700_000, marks=pytest.mark.full)])
def test_a_body_in_chunks_of_one_byte_is_answered(server, answer, count):
    chunks = b"".join(b"1;note\r\n%c\r\n" % byte for byte in padded(count))
    with connect(server) as connection:
        connection.sendall(head_of(GENERATE, "Transfer-Encoding: Chunked") + chunks + b"0\r\nA: b\r\n\r\n")
        status, body = read_response(connection.makefile("rb"))
    assert (status, json.loads(body)) == (200, answer)


def test_a_client_that_expects_100_continue_gets_it_or_the_refusal(server, answer):
    with connect(server) as connection, connection.makefile("rb") as received:
        connection.sendall(head_of(GENERATE, "Content-Length: 200", "Expect: 100-Continue"))
        assert read_response(received) == (100, b"")
        connection.sendall(padded(200))
        assert json.loads(read_response(received)[1]) == answer
        connection.sendall(head_of(GENERATE, f"Content-Length: {LIMIT + 1}", "Expect: 100-continue"))
        status, message = error_of(read_response(received))
    assert status == 413
    assert f"--max-request-bytes is {LIMIT}" in message


def test_pipelined_requests_are_answered_in_order_even_after_an_offer_to_upgrade(server, answer):
    upgrade = head_of(GENERATE, "Connection: Upgrade", "Upgrade: h2c", "Content-Length: 200") + padded(200)
    requests = [upgrade, head_of("/v2/nothing?a=b", method="GET"), post_of(f"{GENERATE}_stream", REQUEST)]
    with connect(server) as connection, connection.makefile("rb") as received:
        connection.sendall(b"".join([*requests, head_of("/v2/health/ready", method="GET")]))
        responses = [read_response(received) for _ in range(4)]
    assert [status for status, _ in responses] == [200, 404, 200, 200]
    assert json.loads(responses[0][1]) == json.loads(responses[2][1].removeprefix(b"data: ")) == answer


@pytest.mark.parametrize("request_line", [b"GET /v2 HTTP/1.0", b"GET /v2 HTTP/1.1"])
def test_a_client_that_closes_its_sending_side_still_gets_its_answer(server, request_line):
    with connect(server) as connection:
        connection.sendall(request_line + b"\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)
        assert b'"name":"triton"' in connection.makefile("rb").read()


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_is_answered(server, answer, coding, compress):
    status, body = call(server, GENERATE, compress(padded(300_000)), {"Content-Encoding": coding})
    assert (status, json.loads(body)) == (200, answer)


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (lambda: b"[" * 300_000, JSON, 400, "nested deeper than the limit of 512"),
        (lambda: b'{"a\\"\\\\":' * 1000, JSON, 400, "nested deeper than the limit of 512"),
        (lambda: zlib.compress(b"[" * 300_000), {"Content-Encoding": "deflate"}, 400, "nested deeper"),
        (lambda: b"[" * 300_000, {"Inference-Header-Content-Length": "0"}, 400, "nested deeper"),
        (lambda: json.dumps(dict.fromkeys(range(5000), 1)), JSON, 400, "4096 keys"),
        (lambda: json.dumps({"k" * 9000 + str(n): 1 for n in range(30)}), JSON, 400, "262144 bytes of keys"),
        (lambda: json.dumps({"text_input": "a" * 17_000_000}), JSON, 413, "'max_prompt_bytes'"),
        (lambda: zlib.compress(padded(LIMIT + 1), 1), {"Content-Encoding": "deflate"}, 413, f"is {LIMIT}"),
        (lambda: gzip.compress(padded(200))[:-9], {"Content-Encoding": "gzip"}, 400, "cut short"),
        (lambda: padded(200), {"Content-Encoding": "gzip"}, 400, "cannot decompress"),
        (lambda: b"{}", {"X-Long": "a" * 200_000}, 431, "limit of 65536 bytes"),
        (lambda: b"{}", {"Content-Length": "-2"}, 400, "not valid HTTP"),
        (lambda: b"x\r\n", {"Transfer-Encoding": "chunked"}, 400, "does not begin with its size"),
    ],
)
def test_a_body_past_a_limit_is_refused_with_its_cause(server, body, headers, status, cause):
    refusal = error_of(call(server, GENERATE, body(), headers))
    assert refusal[0] == status
    assert cause in refusal[1]


@pytest.mark.parametrize(
    "shape", ['"shape": [1000000, 1000000]', '"\\u0073hape" : [18446744073709551615, 0]']
)
def test_a_shape_that_the_body_cannot_fill_is_refused(server, shape):
    body = '{"inputs": [{"name": "text_input", "datatype": "FP32", ' + shape + ', "data": [1]}]}'
    status, message = error_of(call(server, "/v2/models/preprocessing/infer", body))
    assert status == 400
    assert "more elements than its 'data'" in message


def test_an_accepted_encoding_with_an_impossible_weight_is_skipped(server, answer):
    status, body = call(server, GENERATE, padded(200), {"Accept-Encoding": "gzip;q=1e9999, identity;q=0.5"})
    assert (status, json.loads(body)) == (200, answer)


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET /v2 HTTP/1.1\n\n"]
)
def test_another_protocol_is_refused_at_once(server, sent):
    with connect(server) as connection:
        connection.sendall(sent)
        assert read_response(connection.makefile("rb"))[0] == 400


@pytest.mark.full
def test_the_largest_prompt_reaches_the_engine_even_if_every_byte_is_escaped(server):
    status, body = server.generate({"text_input": "\x01" * (8 << 20)}, "reasoner")
    assert status == 400
    assert "max_model_len" in body["error"]


def stream_request(text, **inputs):
    inputs = {"text_input": text, "sampling_parameters": json.dumps(REQUEST["parameters"])} | inputs
    tensors = [
        triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], dtype=object))
        for name, value in inputs.items()
    ]
    return triton._utils._get_inference_request(
        "reasoner", tensors, "", "", None, 0, False, False, 0, None, None
    )


@pytest.mark.parametrize("rounds", [2, pytest.param(100, marks=pytest.mark.full)])
def test_the_header_triton_grpc_error_is_removed(server, stream, rounds):
    bad = stream_request(PROMPT, sampling_parameters='{"max_tokens": -1}')
    stub = stream.client._client_stub
    metadata = [("triton_grpc_error", "true")]
    for _ in range(rounds):
        # If Triton saw the header, it would end this stream at the first bad request, and `list` would raise.
        responses = list(stub.ModelStreamInfer(iter([bad, stream_request(PROMPT), bad]), metadata=metadata))
        assert sorted(bool(each.error_message) for each in responses) == [False, True, True]
        cancelled = stub.ModelStreamInfer(iter([bad, *[stream_request(PROMPT)] * 3]), metadata=metadata)
        next(cancelled)
        cancelled.cancel()
    assert server.output.count("header triton_grpc_error") == 1


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_message_past_the_limit_ends_only_its_own_call(server, stream, answer, compression):
    stub = stream.client._client_stub
    with pytest.raises(grpc.RpcError) as refusal:
        list(stub.ModelStreamInfer(iter([stream_request("a" * 17_000_000)]), compression=compression))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "'max_prompt_bytes'" in refusal.value.details()
    # This stream shares the connection, and was open all the while.
    responses = stream.ask(PROMPT, model="reasoner", sampling_parameters=REQUEST["parameters"])
    assert text_of(responses) == answer["text_output"]


def test_the_top_classes_of_a_text_are_refused(server, stream):
    request = stream_request(PROMPT)
    request.outputs.append(triton.InferRequestedOutput("text_output", class_count=1)._get_tensor())
    with pytest.raises(grpc.RpcError, match="takes no 'classification'") as refusal:
        list(stream.client._client_stub.ModelStreamInfer(iter([request])))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    body = json.dumps({"outputs": [{"name": "text_output", "parameters": {"classification": 1}}]})
    assert "takes no 'classification'" in error_of(call(server, "/v2/models/reasoner/infer", body))[1]


def test_a_message_with_countless_tensors_is_refused(stream):
    request = service_pb2.ModelInferRequest(model_name="reasoner", inputs=[{}] * 5000)
    with pytest.raises(grpc.RpcError, match="limit of 4096 tensors"):
        stream.client._client_stub.ModelInfer(request)


def test_a_message_is_refused_by_its_length_alone_and_padded_or_split_frames_pass(server):
    with connect(server, "grpc") as connection:
        client = Http2(connection)
        too_long = struct.pack(">BI", 0, LIMIT + 1)
        connection.sendall(frame(1, 4, 1, client.header_block("ModelInfer")) + frame(0, 0, 1, too_long))
        _, trailers = client.result(1)
        assert trailers["grpc-status"] == "8"
        assert f"--max-request-bytes is {LIMIT}" in trailers["grpc-message"]

        block = client.header_block("ModelReady")
        padded_with_priority = frame(1, 0x28, 3, b"\x02" + bytes(5) + block[:3] + bytes(2))
        connection.sendall(padded_with_priority + frame(9, 4, 3, block[3:]))
        for byte in grpc_message(service_pb2.ModelReadyRequest(name="reasoner")):
            connection.sendall(frame(0, 8, 3, b"\x03%c\0\0\0" % byte))
        connection.sendall(frame(0, 1, 3))
        data, trailers = client.result(3)
    assert trailers["grpc-status"] == "0"
    assert service_pb2.ModelReadyResponse.FromString(data[5:]).ready


def test_a_refusal_reaches_the_client_before_tritons_answer_to_the_cancelled_call(server):
    """The guard queues its refusal while Triton is paused. The guard is then paused while Triton answers,
    so that it reads Triton's first frame and Triton's status for the call at once.
    """
    size = LIMIT + 2
    with connect(server, "grpc") as connection, ExitStack() as on_end:
        with paused(server.descendants()[0]):
            client = Http2(connection)
            prefix = struct.pack(">BI", 0, size)
            connection.sendall(frame(1, 4, 1, client.header_block("ModelInfer")) + frame(0, 0, 1, prefix))
            wait_for(lambda: f"at least {size} bytes" in server.output)
            on_end.enter_context(paused(psutil.Process(server.process.pid)))
        time.sleep(0.3)
        on_end.close()
        _, trailers = client.result(1)
    assert trailers["grpc-status"] == "8"
