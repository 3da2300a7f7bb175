"""Several answers, biases, word lists and grammars."""

import json
import re
import shutil

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from npu_runtime import InvalidRequestError, SamplingParams
from tests.support import checkpoints, drafts, heads
from tests.support.checkpoints import random_prompts

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "tags": {"$ref": "#/$defs/tags"}},
    "$defs": {"tags": {"type": "array", "items": {"enum": ["红", 7]}, "maxItems": 2}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
LONG = {"max_tokens": 500}


@pytest.fixture(scope="module")
def llm(load):
    return load()


def test_each_of_n_answers_is_that_of_its_own_seed_and_the_prompt_is_computed_once(load):
    llm, (prompt,) = load(max_num_batched_tokens=24), random_prompts(70)
    answers = llm.generate([prompt], SamplingParams(n=3, seed=5))
    assert llm.stats.prefix_hit_tokens == 2 * 64
    alone = llm.generate([prompt] * 3, [SamplingParams(seed=seed) for seed in (5, 6, 7)])
    assert [(each.index, each.token_ids) for each in answers] == list(
        enumerate(each.token_ids for each in alone)
    )
    parts = list(llm.stream(prompt, SamplingParams(n=3, seed=5)))
    assert ["".join(part.text for part in parts if part.index == index) for index in range(3)] == [
        each.text for each in answers
    ]


def test_answers_that_wait_for_their_prompt_hold_up_no_other(load):
    llm = load()
    llm.generate(random_prompts(20, 21, 22, 23), SamplingParams(n=2, max_tokens=1))
    assert llm.stats.eager_steps + llm.stats.replayed_steps == 2


def test_more_answers_than_seats_and_blocks(load):
    keys = {"max_num_seqs": 2, "max_model_len": 64, "num_gpu_blocks_override": 5}
    params, prompts = SamplingParams(n=5, seed=1, max_tokens=25, ignore_eos=True), random_prompts(35, 3)
    assert load(**keys).generate(prompts, params) == load().generate(prompts, params)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_biases_and_word_lists_do_what_transformers_does(tiny, load, platform):
    llm, (prompt,) = load(platform=platform, max_num_seqs=1), random_prompts(9)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny())

    def both(ours, **theirs):
        (completion,) = llm.generate([prompt], SamplingParams(temperature=0, ignore_eos=True, **ours))
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=16, eos_token_id=-1, pad_token_id=0, **theirs
        )
        assert completion.token_ids == expected[0, len(prompt) :].tolist()
        return completion.token_ids

    plain = both({})
    biases = {plain[0]: -100.0, 17: 3.0, 330: 2.5}
    as_sent = {"logit_bias": {str(token): bias for token, bias in biases.items()}, "repetition_penalty": 1.4}
    assert (
        both(
            as_sent, sequence_bias=[[[token], bias] for token, bias in biases.items()], repetition_penalty=1.4
        )
        != plain
    )
    letters = tokenizer.convert_tokens_to_ids(list("xyz"))
    others = {"suppress_tokens": sorted(set(range(checkpoints.VOCAB_SIZE)) - set(letters))}
    spelt = tokenizer.decode(both({"allowed_token_ids": letters}, **others))
    bad = {"allowed_token_ids": letters, "bad_words": [spelt[2:4]]}
    assert spelt[2:4] not in tokenizer.decode(
        both(bad, bad_words_ids=[tokenizer.encode(spelt[2:4])], **others)
    )


def test_a_bad_word_is_kept_out_after_a_space_too(smollm, load):
    llm = load(smollm, max_model_len=64)
    texts = [
        llm.generate("The capital of France is", SamplingParams(temperature=0, bad_words=words))[0].text
        for words in ([], "Paris")
    ]
    assert ["Paris" in text for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(é|😀)+!"}, r"[0-9]{3}-(é|😀)+!"),
        ({"choice": ["yes", 'n"o\n', "😀"]}, 'yes|n"o\n|😀'),
        ({"grammar": 'root ::= "(" [a-c]{1,4} ")"'}, r"\([a-c]{1,4}\)"),
        ({"grammar": 'start: "<" /[xy]{2}/ ">"'}, "<[xy]{2}>"),
        ({"json": {"const": {"a": [1, 2]}}, "disable_any_whitespace": True}, r'{"a":\[1,2\]}'),
    ],
    ids=["regex", "choice", "gbnf", "lark", "compact"],
)
def test_answers_have_their_structure(llm, structure, pattern):
    params = SamplingParams(structured_outputs=structure, n=6, seed=0, ignore_eos=True, **LONG)
    for answer in llm.generate("the", params):
        assert re.fullmatch(pattern, answer.text)
        assert answer.finish_reason == "stop"


@pytest.mark.parametrize("pieces", [False, True])
def test_json_follows_its_schema(tiny, load, tmp_path, pieces):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    if pieces:
        checkpoints.write_sentencepiece_tokenizer(folder)
    params = SamplingParams(guided_decoding=json.dumps({"json": json.dumps(SCHEMA)}), n=8, seed=0, **LONG)
    for answer in load(folder).generate("the", params):
        jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_long_chains_of_rules_and_references_fit_the_stack(llm):
    rules = "\n".join(["start: r0", *(f'r{at}: "a" r{at + 1}' for at in range(9000)), 'r9000: "a"'])
    links = {
        str(at): {"type": "array", "minItems": 1, "items": {"$ref": f"#/$defs/{at + 1}"}}
        for at in range(2500)
    }
    schema = {"$ref": "#/$defs/0", "$defs": links | {"2500": {"type": "null"}}}
    for structure, start in (
        ({"grammar": rules}, "aaa"),
        ({"json": schema, "disable_any_whitespace": True}, "[[["),
    ):
        assert llm.generate("the", SamplingParams(structured_outputs=structure))[0].text.startswith(start)


def test_whitespace_cannot_fill_an_answer(tiny, llm):
    space = AutoTokenizer.from_pretrained(tiny()).encode(" ")[0]
    params = SamplingParams(structured_outputs={"json": {"const": [1]}}, logit_bias={space: 100}, **LONG)
    assert json.loads(llm.generate("the", params)[0].text) == [1]


def test_a_structural_tag_holds_from_its_trigger_on(tiny, llm):
    tag = {"structures": [{"begin": "@f", "schema": {"enum": [1, 2]}, "end": ";"}], "triggers": ["@"]}
    trigger = AutoTokenizer.from_pretrained(tiny()).encode("@")[0]
    params = SamplingParams(
        structured_outputs={"structural_tag": tag}, logit_bias={trigger: 100}, max_tokens=12
    )
    assert re.match("(@f[12];){3}", llm.generate("the", params)[0].text)


def test_a_constraint_yields_to_min_tokens_only_where_it_has_a_choice(llm):
    def answer(**keys):
        return llm.generate("the", SamplingParams(min_tokens=5, logit_bias={checkpoints.EOS: 100}, **keys))[0]

    assert answer(allowed_token_ids=[checkpoints.EOS, 40]).token_ids == [40] * 5 + [checkpoints.EOS]
    assert answer(structured_outputs={"regex": "z{1,2}"}).text == "zz"


@pytest.mark.parametrize(("method", "chance_right"), [("ngram", 1), ("eagle", 0.7), ("suffix", 0)])
def test_drafts_change_no_constrained_answer(tiny, load, monkeypatch, tmp_path, method, chance_right):
    folder, settings = tiny(), {"method": method}
    if method == "eagle":
        folder = tmp_path / "model"
        _, settings = heads.add_head(tiny(), folder, method)
    kinds = [
        {"structured_outputs": {"json": SCHEMA}, "frequency_penalty": 1},
        {"allowed_token_ids": list(range(2, 250)), "min_tokens": 4},
        {"bad_words": list("abcdefgh"), "logit_bias": {9: 2}},
        {},
    ]
    params = [
        SamplingParams(max_tokens=30, logprobs=1, seed=1, temperature=temperature, **keys)
        for keys in kinds
        for temperature in (0, 1)
    ]
    prompts = random_prompts(*range(10, 18))
    expected = load(folder, enforce_eager=True).generate(prompts, params)
    drafts.let_scripts_overrule_heads(monkeypatch)
    drafts.ignore_the_matchers_time(monkeypatch)
    fixed = settings | {"num_speculative_tokens": 3, "adaptive_depth": False}
    llm = load(folder, speculative_config=fixed, max_model_len=64, num_gpu_blocks_override=12)
    drafts.script(llm, monkeypatch, prompts, expected, chance_right)
    assert llm.generate(prompts, params) == expected
    assert min(llm.stats.preemptions, llm.stats.replayed_steps) > 0
    before = llm.stats.accepted_tokens
    llm.generate(prompts[2:3], params[2])
    assert (llm.stats.accepted_tokens > before) == (chance_right > 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n": 129}, "'max_n' is 128"),
        ({"logit_bias": {"331": 1}}, "'logit_bias' holds 331"),
        ({"logit_bias": {"the": 1}}, "'logit_bias' cannot be 'the'"),
        ({"allowed_token_ids": []}, "at least 1 item"),
        ({"allowed_token_ids": [999]}, "'allowed_token_ids' holds 999"),
        ({"structured_outputs": "{"}, "not valid JSON"),
        ({"structured_outputs": {}}, "exactly one of json"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of json"),
        ({"structured_outputs": {"jsn": {}}}, "nearest valid key is 'json'"),
        ({"structured_outputs": {"regex": "("}}, "unclosed group"),
        ({"structured_outputs": {"json": "[" * 5000}}, "'structured_outputs'"),
        ({"structured_outputs": {"json": {"type": "text"}}}, "text"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "missing"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "'max_schema_bytes' is 262144"),
        ({"structured_outputs": {"grammar": "root ::= " + '"a" ' * 5000}}, "must be in Lark"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structures"),
        ({"structured_outputs": {"regex": "z"}, "bad_words": ["z"]}, "leave no token"),
        ({"structured_outputs": {"regex": "yz"}, "bad_words": ["z"]}, "leave no token"),
    ],
)
def test_wrong_constraints_are_explained(llm, keys, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate("the", SamplingParams(**keys))
    assert llm.generate("the")[0].token_ids


def test_expert_load_counts_the_routes_that_transformers_takes(tiny, load):
    llm, (prompt,) = load("qwen3-moe"), random_prompts(9)
    (answer,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
    llm._engine.collect_expert_load()
    model = AutoModelForCausalLM.from_pretrained(tiny("qwen3-moe"), experts_implementation="eager")
    logits = model.model(
        torch.tensor([prompt + answer.token_ids[:-1]]), output_router_logits=True
    ).router_logits
    routes = torch.cat(logits).topk(model.config.num_experts_per_tok).indices
    assert llm._engine.expert_tokens == routes.flatten().bincount(minlength=model.config.num_experts).tolist()
    assert (llm.stats.replayed_steps, llm.stats.piecewise_steps) == (5, 1)
