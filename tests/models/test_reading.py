"""What a load reads, when, on which thread, and what it holds meanwhile. Nothing here is timed."""

import errno
import io
import json
import logging
import os
import re
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from npu_runtime import ConfigError
from npu_runtime.checkpoint import load_progress, read_ahead
from npu_runtime.checkpoint.load_progress import LoadProgress
from npu_runtime.checkpoint.safetensors_file import Header, OpenFile
from npu_runtime.checkpoint.schemes import Fp8Tile, Mxfp4, read_scheme
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.runner import startup
from tests.support import checkpoints

FILE = "model.safetensors"
LAYERS = 4
STACK = (8, 64, 512)
EXPERT_BYTES = 4 * STACK[1] * STACK[2]


def stack_name(layer):
    return f"model.layers.{layer}.experts"


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    save_file({stack_name(layer): torch.full(STACK, layer + 0.5) for layer in range(LAYERS)}, folder / FILE)
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Each of its layers has 6 MiB of experts, and little else."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_local_experts": 16}
    return checkpoints.write(tmp_path_factory.mktemp("moe"), "granite-moe", num_attention_heads=4, **sizes)


@pytest.fixture
def from_storage(monkeypatch):
    """Nothing counts as cached. Lists the bytes that the threads read, and fails if the loader reads any."""
    places = []
    send = os.sendfile

    def noting(target, source, start, count):
        assert threading.current_thread() is not threading.main_thread()
        sent = send(target, source, start, count)
        places.append(range(start, start + sent))
        return sent

    monkeypatch.setattr(OpenFile, "is_cached", lambda file, position: False)
    monkeypatch.setattr(os, "sendfile", noting)
    return places


def finish_reading(files):
    for started in files._load.read_ahead._started.values():
        for task in started.tasks:
            task.result()


def in_order(places):
    return sorted(places, key=lambda place: place.start)


def experts_of(folder, layer, experts):
    place = Header(folder / FILE).entry(stack_name(layer)).place
    return [place[expert * EXPERT_BYTES :][:EXPERT_BYTES] for expert in experts]


@pytest.mark.parametrize(("platform", "quantization"), [("cpu", "int8"), ("reference", None)])
def test_a_load_reads_each_byte_once(moe, load, from_storage, monkeypatch, platform, quantization):
    asked = []
    deliver = read_ahead.ReadAhead.deliver
    monkeypatch.setattr(
        read_ahead.ReadAhead, "deliver", lambda self, span: asked.append(span.place) or deliver(self, span)
    )
    load(moe, platform=platform, quantization=quantization, enforce_eager=True, max_model_len=16)
    places = in_order(from_storage)
    assert in_order(asked) == places
    assert [place.start for place in places[1:]] == [place.stop for place in places[:-1]]
    assert sum(map(len, places)) == sum(tensor.nbytes for tensor in load_file(moe / FILE).values())


def test_a_rank_reads_its_own_experts_ahead_within_the_budget(stacks, from_storage, monkeypatch):
    monkeypatch.setattr(read_ahead, "BUDGET_BYTES", 2 * EXPERT_BYTES)
    files = Safetensors(stacks)
    own = [4, 5, 6]
    # The last layer stands for an MTP head, which may never be loaded.
    with files.loading(LAYERS - 1, shows_progress=False):
        for layer in range(LAYERS - 1):
            for expert in own:
                assert files.read(stack_name(layer), STACK, ([expert],)).eq(layer + 0.5).all()
            finish_reading(files)
            expected = [place for done in range(layer + 1) for place in experts_of(stacks, done, own)]
            ahead = experts_of(stacks, layer + 1, own[:2]) if layer < LAYERS - 2 else []
            assert in_order(from_storage) == expected + ahead


def test_a_wrong_guess_does_not_hold_on_to_the_budget(stacks, from_storage, monkeypatch):
    monkeypatch.setattr(read_ahead, "BUDGET_BYTES", EXPERT_BYTES)
    files = Safetensors(stacks)
    with files.loading(LAYERS, shows_progress=False):
        for layer in range(3):
            files.read(stack_name(layer), STACK, ([layer],))
        finish_reading(files)
        # This second guess could start only once the first had been given up.
        assert experts_of(stacks, 2, [1])[0] in from_storage


def test_a_rank_skips_the_rows_between_its_gate_and_its_up(stacks):
    entry = Header(stacks / FILE).entry(stack_name(0))
    (expert,) = experts_of(stacks, 0, [3])
    row_bytes = EXPERT_BYTES // STACK[1]
    assert entry.places_of(([3], [62, 63, 1, 0, 3])) == [expert[: 4 * row_bytes], expert[62 * row_bytes :]]


def test_a_cached_file_needs_no_thread(stacks, monkeypatch):
    (stacks / FILE).read_bytes()
    if not OpenFile(stacks / FILE).is_cached(0):
        pytest.skip("this file system cannot tell what is cached")
    monkeypatch.delattr(os, "sendfile")
    files = Safetensors(stacks)
    with files.loading(LAYERS, shows_progress=False):
        files.read(stack_name(0), STACK, ())


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EIO])
def test_only_a_real_failure_of_a_thread_ends_the_load(stacks, from_storage, monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "sendfile", fail)
    files = Safetensors(stacks)
    with files.loading(LAYERS, shows_progress=False):
        if number == errno.EINVAL:
            assert files.read(stack_name(0), STACK, ()).eq(0.5).all()
        else:
            with pytest.raises(ConfigError, match=r"model\.safetensors is cut short.*Input/output error"):
                files.read(stack_name(0), STACK, ())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")]


def resident_bytes(path):
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path == str(path))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_host_holds_a_few_experts_and_not_a_layer(moe, load, monkeypatch, quantization):
    layer_bytes = 6 << 20
    mapped = []
    peaks = []
    finish_stack = Weights.finish_stack
    load_model = startup._load_model

    def watching(weights, stack):
        for index, matrix in enumerate(finish_stack(weights, stack)):
            if index == 15:
                mapped.append(resident_bytes(moe / FILE))
            yield matrix

    def measuring(*arguments):
        loaded = []
        peaks.append(peak_tensor_bytes(lambda: loaded.append(load_model(*arguments))))
        return loaded[0]

    monkeypatch.setattr(Weights, "finish_stack", watching)
    monkeypatch.setattr(startup, "_load_model", measuring)
    llm = load(moe, platform="reference", quantization=quantization, enforce_eager=True, max_model_len=16)
    experts = [block._mlp._experts for _, block in llm._engine.runner.model._layers]
    kept = sum(each.gate_up.data.nbytes + each.down.data.nbytes for each in experts)
    others = sum(x.nbytes for x in load_file(moe / FILE).values()) - len(experts) * layer_bytes
    # `reference` stands in for a device, so what it keeps does not count.
    assert peaks[0] - kept - others < layer_bytes / 8
    # The system may map up to a huge page around each page that is touched.
    assert max(mapped) <= layer_bytes
    assert resident_bytes(moe / FILE) == 0
    assert str(moe / FILE) not in [file.path for file in psutil.Process().open_files()]


def test_a_long_load_logs_a_few_lines(moe, load, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    LoadProgress(3, is_shown=True).show(3)
    monkeypatch.setattr(load_progress, "QUIET_SECONDS", 0)
    LoadProgress(3, is_shown=False).show(3)
    assert not caplog.messages
    progress = LoadProgress(61, is_shown=True)
    for layers in range(1, 62):
        progress.add_bytes(1 << 30)
        progress.show(layers)
    assert len(caplog.messages) == 9
    assert caplog.messages[-1].startswith("loaded 61 of 61 layers: 61.0 GiB in ")
    load(moe, enforce_eager=True, max_model_len=16)
    assert re.search(r"(?s)loaded 1 of (\d) layers.*loaded \1 of \1 layers", caplog.text)


def test_a_terminal_gets_a_bar_in_place_of_the_lines(moe, load, caplog, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(load_progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    load(moe, enforce_eager=True, max_model_len=16)
    assert "Loading: 100%" in terminal.getvalue()
    assert "layers:" not in caplog.text


def fp8_files(folder, codes, scales):
    save_file({"w": codes.view(torch.float8_e4m3fn), "w_scale_inv": scales}, folder / FILE)
    return Safetensors(folder, Fp8Tile(16, 32))


@pytest.mark.parametrize("stored_as", ["float32", "uint8", "float8_e8m0fnu"])
def test_every_fp8_number_is_widened_exactly(tmp_path, stored_as):
    if not hasattr(torch, stored_as):
        pytest.skip("this torch has no such type")
    finite = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    codes = finite.repeat(2, 20, 1)
    exponents = torch.arange(100, 132, dtype=torch.uint8).view(2, 2, 8)
    scales = (exponents - 127.0).exp2()
    stored = scales if stored_as == "float32" else exponents.view(getattr(torch, stored_as))
    files = fp8_files(tmp_path, codes, stored)
    spread = scales.repeat_interleave(16, 1).repeat_interleave(32, 2)[:, :20, :254]
    expected = codes.view(torch.float8_e4m3fn).float() * spread
    assert files.read("w", codes.shape, ()).equal(expected)
    part = files.read_as("w", codes.shape, ([1], [17, 2], range(40, 254)), torch.bfloat16)
    assert part.equal(expected[1:, [17, 2], 40:].bfloat16())


def test_fp8_takes_no_detour_through_float32(tmp_path):
    codes = torch.ones(2048, 2048, dtype=torch.uint8)
    files = fp8_files(tmp_path, codes, torch.ones(128, 64))
    assert peak_tensor_bytes(lambda: files.read_as("w", codes.shape, (), torch.bfloat16)) < 4 * codes.numel()


def test_other_8_bit_floats_and_damaged_ones_are_refused(tmp_path):
    codes = torch.full((2, 2), 255, dtype=torch.uint8)
    with pytest.raises(ConfigError, match="weights in w are not all finite"):
        fp8_files(tmp_path, codes, torch.ones(1, 1)).read("w", (2, 2), ())
    save_file({"w": codes.view(torch.float8_e5m2)}, tmp_path / FILE)
    with pytest.raises(ConfigError, match="is F8_E5M2, which is not supported"):
        Safetensors(tmp_path).read("w", (2, 2), ())
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for key, value in [("fmt", "e5m2"), ("scale_fmt", "ue4m3"), ("weight_block_size", None)]:
        with pytest.raises(ConfigError, match=f"'{key}'"):
            read_scheme(tmp_path, {"text_config": {"quantization_config": fp8 | {key: value}}})


@pytest.mark.skipif("RELEASED_CONFIGS" not in os.environ, reason="RELEASED_CONFIGS is not set")
def test_the_released_settings_are_understood(tmp_path):
    def scheme_of(name):
        path = Path(os.environ["RELEASED_CONFIGS"], f"{name}.json")
        return read_scheme(tmp_path, json.loads(path.read_text()))

    for name in ("MiniMaxAI--MiniMax-M2.5", "zai-org--GLM-5.2-FP8", "deepseek-ai--DeepSeek-V3.2"):
        assert scheme_of(name) == Fp8Tile(128, 128)
    gpt_oss = scheme_of("openai--gpt-oss-120b")
    assert gpt_oss.holds("model.layers.3.mlp.experts.down_proj")
    assert not gpt_oss.holds("model.layers.3.mlp.experts.down_proj_bias")
    assert not Mxfp4(("model.layers.*.mlp",)).holds("model.layers.3.mlp.experts.down_proj")
    kimi = scheme_of("moonshotai--Kimi-K2.5")
    for prefix in ("", "language_model."):
        assert kimi.format_of(f"{prefix}model.layers.1.mlp.experts.7.up_proj")[:2] == (4, 32)
        floats = ["self_attn.o_proj", "mlp.up_proj", "mlp.shared_experts.up_proj"]
        assert not any(kimi.format_of(f"{prefix}model.layers.0.{module}") for module in floats)
        assert kimi.format_of(f"{prefix}lm_head") is None
