"""Each failed request leaves one log line and one count, and none of its text."""

import json
import logging
import random
import re
import threading
import time

import numpy as np
import pytest

from npu_runtime.errors import InvalidRequestError, NpuError, loggable_cause
from npu_runtime.triton.failure_log import FailureLog
from npu_runtime.validation import quote
from tests.server.harness import PATIENCE, wait_for

CANARY = "zebra_quartz"


def chat(*messages, **inputs):
    return {"text": None, "model": "chat", "messages": json.dumps(messages), **inputs}


def constrained(**structure):
    return {"sampling_parameters": {"structured_outputs": structure}}


FAILING = [
    {"text": f"{CANARY} " * 3000},
    {"text": CANARY.encode() + b"\xff"},
    {"sampling_parameters": {"temperature": CANARY}},
    {"sampling_parameters": {CANARY: 1}},
    {"sampling_parameters": {"stop": {CANARY: [f"it's {CANARY}"]}}},
    {"sampling_parameters": {"logit_bias": {CANARY: 1}}},
    {"sampling_parameters": {"lora_name": CANARY}},
    {"sampling_parameters": f'{{"stop": {CANARY}}}'},
    {"sampling_parameters": f'["{CANARY}"]'},
    {"parameters": {"top_k": CANARY}},
    constrained(regex=f"({CANARY}"),
    constrained(grammar=f"start: {CANARY}"),
    constrained(grammar=f"root ::= {CANARY}"),
    constrained(json={"type": CANARY}),
    constrained(json={"$ref": f"#/{CANARY}"}),
    constrained(json=f"{{{CANARY}"),
    constrained(**{CANARY: 1}),
    chat({"role": CANARY, "content": CANARY}),
    chat({"role": "user", "content": [{"type": CANARY}]}),
    chat({"role": "user", "content": {CANARY: 1}}),
    chat(CANARY),
    chat({"role": "user", "content": CANARY}, sampling_parameters={"top_p": CANARY}),
    chat({"role": "user", "content": CANARY}, chat_template_kwargs=f'{{"a": {CANARY}'),
    chat() | {"messages": f'[{{"role": "user", "content": "a"}} {CANARY}]'},
    {
        "model": "ensemble",
        "text": np.array([[f"{CANARY} " * 3000]], object),
        "max_tokens": np.array([[1]], np.int32),
    },
]


def lines_with(server, text):
    return [line for line in server.output.splitlines() if text in line]


def count(server, name, **labels):
    series = server.series(name, labels.pop("model", "llm"))
    return sum(value for own, value in series if labels.items() <= own.items())


def test_each_failure_has_one_line_with_its_id_and_none_of_its_text(server):
    for number, case in enumerate(FAILING):
        with server.grpc() as stream:
            assert stream.ask(**{"text": CANARY, "request_id": f"case-{number}"} | case)[-1].error, case
            stream.close()
    wait_for(lambda: all(f"'case-{number}'" in server.output for number in range(len(FAILING))))
    lines = lines_with(server, "request 'case-")
    assert len(lines) == len(FAILING)
    assert all(re.search(r"failed \((invalid|unsupported)\): \S+ \S+", line) for line in lines)
    assert "'temperature' cannot be" in lines_with(server, "'case-2'")[0]
    assert CANARY not in server.output


def test_an_id_is_escaped_and_cut_and_a_time_stands_in_for_none(server, stream):
    stream.ask("", request_id="odd\n[llm] forged \x1b[0m\u2028" + "x" * 5000)
    before = len(lines_with(server, "without an id"))
    server.generate({"text_input": "a", "top_p": 7})
    server.generate({"id": "over-http", "text_input": "a", "top_p": 7})
    wait_for(lambda: lines_with(server, "request 'over-http'"))
    [line] = lines_with(server, "forged")
    assert line.startswith(r"[llm] request 'odd\n[llm] forged \x1b[0m\u2028xxx")
    assert len(line) < 400
    [line] = lines_with(server, "without an id")[before:]
    assert re.search(r"of \d{4}-\d\d-\d\dT[\d:.]+\+00:00 failed", line)


def test_outcomes_are_counted_by_reason(server):
    def outcomes():
        return [
            *(
                count(server, "vllm:request_success_total", finished_reason=each)
                for each in ("stop", "length")
            ),
            *(
                count(server, "npu:request_failure_total", reason=each)
                for each in ("invalid", "unsupported", "timeout", "cancelled", "internal")
            ),
            count(server, "npu:request_failure_total", model="chat_template", reason="invalid"),
        ]

    # Requests of earlier tests may still be waiting for their cancellation to be noticed.
    wait_for(lambda: not server.metric("vllm:num_requests_running"))
    # An idle backend publishes before it takes another request. So after the first of these, the earlier
    # counts are complete, and once the second is counted, all are.
    server.generate({"text_input": ""})
    unsupported = count(server, "npu:request_failure_total", reason="unsupported")
    server.generate({"text_input": "a", "lora_name": "a"})
    wait_for(lambda: count(server, "npu:request_failure_total", reason="unsupported") > unsupported)
    before = np.array(outcomes())
    with server.grpc() as stream:
        stream.ask("a", sampling_parameters={"allowed_token_ids": [99], "stop_token_ids": [99]})
        stream.ask("a", sampling_parameters={"n": 2, "max_tokens": 1, "ignore_eos": True})
        stream.ask("")
        stream.ask("a", sampling_parameters={"lora_name": "a"})
        stream.ask(**chat())
        stream.send("a", sampling_parameters={"n": 8, "max_tokens": 2000, "ignore_eos": True})
        assert "timeout" in stream.ask("a", sampling_parameters={"timeout": 1})[-1].error
    wait_for(lambda: list(outcomes() - before) == [1, 2, 1, 1, 1, 1, 0, 1])


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("the model's logits for this request are not finite", None),
        ("the prompt is too long: it has 9 bytes, but the server's limit 'max_prompt_bytes' is 8", None),
        ("[INVALID_ARG] Error generating stream: the prompt is empty", "the prompt is empty"),
        ("the chat template refused the messages: my secret", "the chat template refused the messages ..."),
        ("unknown key 'my_secret', the nearest is 'seed'", "unknown key '...', the nearest is 'seed'"),
        ("a prompt is a text, not [101, 102]", "a prompt is a text, not ..."),
        ('it cannot be "it\'s secret"', "it cannot be ..."),
        ("it cannot be b's ecret'", "it cannot be b'...'"),
        ("first\nsecret", "first ..."),
        ("a" * 1000, "a" * 300 + " ..."),
    ],
)
def test_a_cause_ends_where_a_clients_text_could_begin(message, logged):
    assert loggable_cause(NpuError(message)) == (logged or message)


def test_no_quoted_text_passes_whatever_its_quotes_and_length():
    generator = random.Random(0)
    pieces = ["'", '"', "\\", "'s ", " ", "Z", "ZZZZZZZZ", "\n", ": ", "'seed'"]
    for _ in range(2000):
        text = "".join(generator.choices(pieces, k=generator.randrange(60)))
        for quoted in (quote(text), repr(text), quote([text]), quote(text.encode())):
            assert "Z" not in loggable_cause(NpuError(f"'stop' cannot be {quoted}, sadly")), quoted


def test_a_foreign_exception_is_given_by_its_type_and_place():
    with pytest.raises(ValueError, match=CANARY) as raised:
        int(CANARY)
    assert re.fullmatch(r"ValueError at test_failures\.py:\d+", loggable_cause(raised.value))


def test_a_log_that_nobody_reads_blocks_no_caller_and_says_what_it_lost(monkeypatch):
    monkeypatch.setattr("npu_runtime.triton.failure_log._MOST_UNWRITTEN_LINES", 10)
    is_read = threading.Event()
    lines = []

    class Blocked(logging.Handler):
        def emit(self, record):
            assert is_read.wait(PATIENCE)
            lines.append(record.getMessage())

    monkeypatch.setattr(logging.getLogger("npu_runtime.triton.failure_log"), "handlers", [Blocked()])
    log = FailureLog()
    for number in range(100):
        log.add(str(number), time.monotonic(), InvalidRequestError("wrong"))
    is_read.set()
    wait_for(lambda: lines and "too slowly" in lines[-1])
    log.close()
    assert len(lines) <= 12
    assert f"for {100 - len(lines[:-1])} more failures" in lines[-1]
