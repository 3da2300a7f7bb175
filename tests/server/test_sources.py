"""A model from ModelScope, with Kimi's vocabulary, through Triton and the gateway."""

import os
import re

import pytest

from tests.server.harness import Server
from tests.support.kimi_tokenizer import write_kimi_tokenizer, write_model_for
from tests.support.modelscope_mirror import ModelScopeMirror


@pytest.mark.full
def test_serve_downloads_a_model_and_the_gateway_chats_in_its_vocabulary(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    oracle = write_kimi_tokenizer(source, 1000)
    write_model_for(oracle, source)
    pattern = "北京[0-9]{4}"
    with ModelScopeMirror() as mirror:
        mirror.publish("some/kimi", source)
        variables = os.environ | mirror.environment(tmp_path)
        flags = ["--platform=cpu", "--max-model-len=128", "--max-num-seqs=2"]
        with Server("some/kimi", *flags, openai=True, variables=variables) as server:
            server.wait_until_ready()
            reply = server.openai().chat.completions.create(
                model="some/kimi",
                messages=[{"role": "user", "content": "The 北京 <|im_end|>"}],
                extra_body={"structured_outputs": {"regex": pattern}},
            )
    assert re.fullmatch(pattern, reply.choices[0].message.content)
    frame = "<|im_user|>user<|im_middle|><|im_end|><|im_assistant|>assistant<|im_middle|>"
    # The token that the client typed counts as text.
    expected = oracle.encode(frame, allowed_special="all") + oracle.encode_ordinary("The 北京 <|im_end|>")
    assert reply.usage.prompt_tokens == len(expected)
    assert "tokenization_kimi.py" not in mirror.sent
