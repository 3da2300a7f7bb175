"""Requests for different adapters never affect each other, whatever is batched, cached or swapped."""

import shutil
import threading

import pytest

from npu_runtime import InvalidRequestError, UnsupportedRequestError
from npu_runtime.checkpoint.adapter_files import AdapterFiles
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.runner import adapter_loader
from tests.support import adapters, checkpoints, oracle
from tests.support.adapters import KINDS, greedy
from tests.support.checkpoints import random_prompts

PROMPT = random_prompts(50)[0]


@pytest.fixture(scope="module")
def alone(load_adapted):
    """Returns the logprobs of a request that has an eager engine to itself."""
    llm = load_adapted(enforce_eager=True, enable_prefix_caching=False)
    return lambda name, prompt=PROMPT, **keys: llm.generate([prompt], greedy(name, **keys))[0].logprobs


def submit(engine, name, priority=0, **keys):
    (request,) = engine.intake.accept(PROMPT, greedy(name, **keys), priority=priority)
    engine.add(request)
    return request


def step_until(engine, condition):
    while not condition():
        assert engine.has_work
        engine.step()


def test_no_bit_depends_on_the_batch_the_slots_or_preemption(load_adapted, alone):
    llm = load_adapted(max_loras=2, max_num_batched_tokens=37, num_gpu_blocks_override=9, max_model_len=96)
    # Another thread decides when an adapter joins the batch, so each one's requests alone overfill the cache.
    prompts = random_prompts(30, 31, 14, 29, 1, 30, 15, 31, 31, 14, 30, 30)
    names = [*KINDS, None] * 3
    completions = llm.generate(prompts, [greedy(name, max_tokens=24) for name in names])
    assert llm.stats.preemptions > 0
    for name, prompt, completion in zip(names, prompts, completions, strict=True):
        assert completion.logprobs == alone(name, prompt, max_tokens=24)


@pytest.mark.parametrize(
    "keys", [{"dtype": "bfloat16"}, pytest.param({"quantization": "int4"}, marks=pytest.mark.full)]
)
def test_a_request_without_an_adapter_has_the_bits_of_a_plain_engine(load, tmp_path, keys):
    # At this size, the plain engine applies SwiGLU inside the matmul.
    source = checkpoints.write(tmp_path / "model", "llama", intermediate_size=128)
    llm = load(source, enable_lora=True, lora_modules={"a": adapters.write(source, tmp_path / "a")}, **keys)
    llm.generate([[5]], greedy("a"))
    adapted, plain = llm.generate([PROMPT] * 2, [greedy("a"), greedy()])
    assert adapted.logprobs != plain.logprobs == load(source, **keys).generate([PROMPT], greedy())[0].logprobs


@pytest.mark.parametrize("model", ["llama", pytest.param("qwen3.5", marks=pytest.mark.full)])
def test_a_prefix_belongs_to_one_name_and_one_content(load_adapted, adapters_of, tmp_path, model):
    folders = adapters_of(model)
    for name in ("first", "twin"):
        shutil.copytree(folders["whole"], tmp_path / name)
    llm = load_adapted(model, lora_folder=tmp_path, max_loras=1)

    def ask(name):
        return llm.generate([PROMPT], greedy(name))[0]

    fresh = {name: ask(name) for name in (None, "first", "twin", "patterns")}
    assert [each.num_cached_tokens for each in fresh.values()] == [0] * 4
    # Its blocks have outlasted its slot.
    again = ask("first")
    assert again.num_cached_tokens >= 32
    assert again.logprobs == fresh["first"].logprobs
    shutil.copytree(folders["patterns"], tmp_path / "first", dirs_exist_ok=True)
    replaced = ask("first")
    assert replaced.num_cached_tokens == 0
    assert replaced.logprobs == fresh["patterns"].logprobs


@pytest.mark.usefixtures("_quick_reader")
def test_a_running_request_keeps_the_weights_that_it_began_with(load_adapted, adapters_of, alone, tmp_path):
    shutil.copytree(adapters_of()["whole"], tmp_path / "a")
    engine = load_adapted(lora_folder=tmp_path)._engine
    older = submit(engine, "a", max_tokens=40)
    step_until(engine, lambda: older.has_output)
    shutil.copytree(adapters_of()["subset"], tmp_path / "a", dirs_exist_ok=True)
    newer = submit(engine, "a")
    step_until(engine, lambda: older.ended and newer.ended)
    assert older.take_output().logprobs == alone("whole", max_tokens=40)
    assert newer.take_output().logprobs == alone("subset")


def test_streams_get_a_token_in_every_step_of_a_swap(load_adapted, alone, monkeypatch):
    engine = load_adapted()._engine
    running = submit(engine, "whole", max_tokens=500)
    step_until(engine, lambda: running.has_output)
    may_read = threading.Event()
    read = AdapterFiles.read

    def read_slowly(*arguments):
        assert may_read.wait(60)
        return read(*arguments)

    monkeypatch.setattr(AdapterFiles, "read", read_slowly)
    monkeypatch.setattr(adapter_loader, "_BYTES_BETWEEN_STEPS", 1)
    waiting = submit(engine, "patterns")
    assert [engine.step() for _ in range(5)] == [[running]] * 5
    assert engine.stats.waiting == 1
    may_read.set()
    engine.runner.adapter_loader._reading[1].result()
    # The copy takes a step for each table of each projection.
    assert [engine.step() for _ in range(10)] == [[running]] * 10
    step_until(engine, lambda: waiting.ended)
    assert waiting.take_output().logprobs == alone("patterns")
    logprobs = running.take_output().logprobs
    assert logprobs == alone("whole", max_tokens=len(logprobs))


def test_files_that_change_while_they_are_read_are_not_mixed(
    load_adapted, adapters_of, tmp_path, monkeypatch
):
    shutil.copytree(adapters_of()["whole"], tmp_path / "a")
    llm = load_adapted(lora_folder=tmp_path, enforce_eager=True)
    read = AdapterFiles.read

    def read_and_overwrite(files, module, dtype):
        if module == "layers.1.mlp.up_proj":
            adapters.edit_tensors(tmp_path / "a", lambda tensors: [each.neg_() for each in tensors.values()])
        return read(files, module, dtype)

    monkeypatch.setattr(AdapterFiles, "read", read_and_overwrite)
    with pytest.raises(UnsupportedRequestError, match="changed while they were read"):
        llm.generate([[5]], greedy("a"))


@pytest.mark.usefixtures("_quick_reader")
def test_a_step_with_adapters_is_one_native_call(load_adapted, monkeypatch):
    calls = []
    run = Kernels.run
    monkeypatch.setattr(Kernels, "run", lambda kernels, code: (calls.append(code), run(kernels, code)))
    engine = load_adapted()._engine
    requests = [submit(engine, name, max_tokens=500) for name in (*KINDS, None)]
    step_until(engine, lambda: all(request.has_output for request in requests))
    calls.clear()
    assert len(engine.step()) == 4
    assert len(calls) == 1


def test_a_busy_adapter_cannot_starve_another(load_adapted):
    engine = load_adapted(max_loras=1)._engine
    first = submit(engine, "whole", max_tokens=20)
    step_until(engine, lambda: first.has_output)
    other = submit(engine, "subset")
    engine.step()
    engine.runner.adapter_loader._reading[1].result()
    engine.step()
    engine.step()
    later = submit(engine, "whole", max_tokens=500)
    step_until(engine, lambda: other.ended)
    assert first.ended
    assert not later.has_output
    step_until(engine, lambda: later.has_output)


@pytest.mark.usefixtures("_quick_reader")
def test_a_cancelled_swap_frees_the_slot_that_it_was_waiting_for(load_adapted):
    engine = load_adapted(max_loras=1)._engine
    first = submit(engine, "whole", max_tokens=500)
    step_until(engine, lambda: first.has_output)
    other = submit(engine, "subset")
    step_until(engine, lambda: engine._adapter_slots._swap and engine._adapter_slots._swap.draining)
    later = submit(engine, "whole")
    engine.remove(other)
    step_until(engine, lambda: later.ended)
    assert not first.ended
    engine.remove(first)
    assert not engine.has_work


def test_the_most_urgent_adapter_is_swapped_in_first(load_adapted):
    engine = load_adapted(max_loras=1)._engine
    usual = submit(engine, "whole")
    urgent = submit(engine, "subset", priority=1)
    step_until(engine, lambda: urgent.ended)
    assert not usual.has_output


@pytest.mark.usefixtures("_quick_reader")
def test_a_bad_adapter_fails_only_its_own_requests(load_adapted, adapters_of, alone, tmp_path, caplog):
    bad = shutil.copytree(adapters_of()["whole"], tmp_path / "bad")
    (bad / "adapter_model.safetensors").write_bytes(b"cut short")
    engine = load_adapted(lora_modules=adapters_of() | {"bad": bad}, max_loras=1)._engine
    assert "requests for the adapter 'bad' will fail" in caplog.text
    healthy = submit(engine, "whole", max_tokens=40)
    step_until(engine, lambda: healthy.has_output)
    failing = [submit(engine, "bad") for _ in range(2)]
    step_until(engine, lambda: all(request.ended for request in (healthy, *failing)))
    assert healthy.take_output().logprobs == alone("whole", max_tokens=40)
    for request in failing:
        assert str(request.error).startswith(
            "the adapter 'bad' cannot be used: adapter_model.safetensors is cut"
        )
    shutil.copytree(adapters_of()["subset"], bad, dirs_exist_ok=True)
    repaired = submit(engine, "bad")
    step_until(engine, lambda: repaired.ended)
    assert repaired.take_output().logprobs == alone("subset")


def test_only_the_operators_folder_adds_adapters(load, load_adapted, adapters_of, tmp_path):
    for place in ("outside", "served/.hidden", "served/deep/er"):
        shutil.copytree(adapters_of()["whole"], tmp_path / place)
    llm = load_adapted(lora_folder=tmp_path / "served")
    for name in (
        "../outside",
        str(tmp_path / "outside"),
        ".hidden",
        "deep/er",
        "deep",
        "..",
        "a\0",
        "x" * 999,
    ):
        with pytest.raises(InvalidRequestError, match=r"the adapters are 'whole', 'patterns', 'subset'$"):
            llm.generate([[5]], greedy(name))
    (tmp_path / "outside").rename(tmp_path / "served" / "新 one")
    assert (
        llm.generate([[5]], greedy("新 one"))[0].token_ids
        == llm.generate([[5]], greedy("whole"))[0].token_ids
    )
    with pytest.raises(UnsupportedRequestError, match="LoRA is off"):
        load(enforce_eager=True).generate([[5]], greedy("whole"))


def test_going_back_to_an_older_version_gives_its_weights(load_adapted, adapters_of, alone, tmp_path):
    def link_to(kind):
        (tmp_path / "a").unlink(missing_ok=True)
        (tmp_path / "a").symlink_to(adapters_of()[kind])

    engine = load_adapted(lora_folder=tmp_path, max_loras=2)._engine
    link_to("whole")
    overtaken = submit(engine, "a", max_tokens=40)
    link_to("subset")
    step_until(engine, lambda: overtaken.has_output)
    link_to("whole")
    later = submit(engine, "a")
    step_until(engine, lambda: overtaken.ended and later.ended)
    assert overtaken.take_output().logprobs == alone("subset", max_tokens=40)
    assert later.take_output().logprobs == alone("whole")
    assert not engine.has_work


@pytest.mark.usefixtures("_quick_reader")
def test_an_adapter_that_overflows_reaches_no_other_row(load, tiny, adapters_of, tmp_path):
    def inflate(tensors):
        for name, tensor in tensors.items():
            if "lora_A" in name:
                tensor.copy_(tensor.sign() * 6e4)

    adapters.edit_tensors(shutil.copytree(adapters_of()["whole"], tmp_path / "huge"), inflate)
    # This platform multiplies every row by every slot.
    keys = {"platform": "reference", "dtype": "float16", "enforce_eager": True}
    engine = load(enable_lora=True, lora_modules=adapters_of(), lora_folder=tmp_path, **keys)._engine
    healthy = {name: submit(engine, name, max_tokens=40) for name in ("whole", None)}
    step_until(engine, lambda: all(request.has_output for request in healthy.values()))
    huge = submit(engine, "huge")
    step_until(engine, lambda: huge.ended)
    assert "not finite" in str(huge.error)
    for name, request in healthy.items():
        assert request.error is None
        again = submit(engine, name)
        step_until(engine, lambda again=again: again.ended)
        share = oracle.TOLERANCES["float16"]
        adapters.check_completion(
            tiny(), "float16", share, adapters_of().get(name), PROMPT, again.take_output()
        )
