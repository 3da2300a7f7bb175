import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as LibraryTokenizer
from tokenizers.decoders import DecodeStream

from npu_runtime import SamplingParams
from npu_runtime.engine.request import Request
from npu_runtime.engine.stop_strings import StopStrings
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.runner.batch import Sequence
from tests.support import checkpoints
from tests.support.checkpoints import BOS, EOS

TEXTS = st.lists(
    st.sampled_from([" the", " fox", " dog", "x", " ", "\n", "é", "😀", "你", "Я", "\0"]), max_size=12
)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    getattr(checkpoints, f"write_{request.param}_tokenizer")(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def answer(tokenizer, prompt_ids, token_ids, **params):
    """The pieces of a request to which the model answers with these tokens."""
    params = SamplingParams(**params)
    stops, length = frozenset({EOS, *params.stop_token_ids}), len(prompt_ids) + len(token_ids)
    sequence = Sequence(list(prompt_ids), len(prompt_ids), params, 0, stops, length)
    request, pieces = Request(sequence, tokenizer, None, 0, False), []
    while not request.ended:
        request.append(token_ids[len(pieces)], None)
        pieces.append(request.take_output().text)
    return pieces


@given(prompt=st.sampled_from(["the", "😀", "the \ufffd"]), parts=TEXTS)
def test_pieces_join_to_the_text_and_split_no_character(tokenizer, prompt, parts):
    text = " the" + "".join(parts)
    prompt_ids = tokenizer.encode(prompt)
    pieces = answer(tokenizer, prompt_ids, tokenizer.encode(prompt + text)[len(prompt_ids) :])
    assert "".join(pieces) == text


@given(token_ids=st.lists(st.integers(2, checkpoints.VOCAB_SIZE - 1), min_size=1, max_size=20))
def test_any_tokens_decode_and_later_text_recovers(folder, tokenizer, token_ids):
    ending = LibraryTokenizer.from_file(str(folder / "tokenizer.json")).encode(
        "the lazy dog", add_special_tokens=False
    )
    assert "".join(answer(tokenizer, [5], token_ids + ending.ids)).endswith(" lazy dog")


def test_a_character_cut_off_by_the_length_limit_is_left_out(tokenizer):
    token_ids = tokenizer.encode("the fox😀")
    prompt_len = len(tokenizer.encode("the"))
    assert "".join(answer(tokenizer, token_ids[:prompt_len], token_ids[prompt_len:-1])) == " fox"


def test_stop_tokens_and_special_tokens_in_the_text(tokenizer):
    prompt = tokenizer.encode("the")
    (fox,) = tokenizer.encode("the fox")[len(prompt) :]

    def text(token_ids, **params):
        return "".join(answer(tokenizer, prompt, token_ids, **params))

    assert text([fox, BOS, EOS]) == " fox"
    assert text([fox, BOS, EOS], skip_special_tokens=False) == " fox<s>"
    assert text([fox, EOS], skip_special_tokens=False, include_stop_str_in_output=True) == " fox</s>"
    assert text([fox, fox], stop_token_ids=[fox]) == " fox"
    assert text([fox, fox, fox], stop="ox", min_tokens=1) == " fox f"
    assert text([fox], detokenize=False) == ""
    assert tokenizer.token_text(fox) == " fox"


@given(st.lists(st.integers(0, 280), max_size=12), st.booleans())
def test_remembered_texts_are_those_that_a_stream_decodes(tokenizer, token_ids, skip_special_tokens):
    # The stream by itself rewrites bytes that an invalid one follows, so those are left out.
    token_ids = [token for token in token_ids if "\ufffd" not in tokenizer.token_text(token)]
    token_ids += tokenizer.encode("é the 😀 fox")
    stream = DecodeStream(tokenizer._with_special.mid_text, skip_special_tokens)
    expected = [stream.step(tokenizer._backend, token) or "" for token in token_ids]
    for _ in range(2):
        assert list(map(tokenizer.continuing([9], skip_special_tokens).add, token_ids)) == expected


def test_bytes_that_never_make_a_character_do_not_pile_up(tokenizer):
    last_byte, detokenizer = tokenizer.encode("😀")[-1], tokenizer.continuing([9], True)
    assert "".join(map(detokenizer.add, [last_byte, BOS] * 130)) == "\ufffd" * 128


def test_a_chat_prompt_has_one_bos_and_its_messages_stay_text(tokenizer):
    prompt = tokenizer.chat_prompt([{"role": "user", "content": "{{ 6 * 7 }}"}])
    assert prompt == "<s>[user] {{ 6 * 7 }}\n[assistant]"
    assert tokenizer.encode(prompt).count(BOS) == 1


@given(
    pieces=st.lists(st.text("ab", max_size=3), max_size=10),
    stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_stop_strings_cut_where_a_search_of_the_whole_text_would(pieces, stops, include):
    whole = "".join(pieces)
    expected = whole
    for end in range(len(whole) + 1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(lengths)]
            break

    stop_strings, released = StopStrings(tuple(stops), include), ""
    for count, piece in enumerate(pieces, start=1):
        text, stopped = stop_strings.add(piece, may_stop=True)
        released += text
        if stopped:
            break
        assert len("".join(pieces[:count])) - len(released) < max(map(len, stops), default=1)
    assert released + stop_strings.flush() == expected
