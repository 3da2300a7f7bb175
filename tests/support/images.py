"""Small random checkpoints with vision towers, images for them, and what transformers makes of both."""

import base64
import copy
import io
import json
from functools import lru_cache

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from npu_runtime import SamplingParams
from tests.support import checkpoints, oracle, routers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The first added token, in every checkpoint here.
IMAGE_TOKEN = "<image>"
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)

_TOKENS = [IMAGE_TOKEN, "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}{{ '(<image>)' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}\n{% endfor %}[assistant]"
)
_TEXT = {
    "vocab_size": checkpoints.VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": checkpoints.CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": checkpoints.BOS,
    "eos_token_id": checkpoints.EOS,
}
# A slow base, so that even the last pairs turn, and counts that leave some of those to the axis of time.
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [7, 5, 4], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 53,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "initializer_range": 0.15,
}
_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_attention_heads": 3,
    "patch_size": 4,
    "image_size": 24,
    "initializer_range": 0.15,
}
_HYBRID = checkpoints.VARIANTS["qwen3.5"].keys
# The model's type, and the keys of its text model and of its tower.
VARIANTS = {
    "qwen3-vl": ("qwen3_vl", {"rope_parameters": _MROPE}, _DEEPSTACK),
    "qwen3-vl-moe": ("qwen3_vl_moe", {"rope_parameters": _MROPE, **_EXPERTS}, _DEEPSTACK),
    "qwen3.5": ("qwen3_5", _HYBRID, _QWEN_TOWER),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 43},
        _QWEN_TOWER,
    ),
    "idefics3": ("idefics3", {"model_type": "llama"}, _SIGLIP),
}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}


def write(folder, name, text=None, tower=None):
    """In the layout of the released checkpoints."""
    model_type, text_keys, tower_keys = copy.deepcopy(VARIANTS[name])
    text_keys = _TEXT | text_keys | (text or {})
    tower_keys |= tower or {}
    checkpoints.write_byte_level_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=_TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": _TOKENS})
    tokenizer.save_pretrained(folder)
    if model_type == "idefics3":
        outer = {"scale_factor": 2, "pad_token_id": None}
        processor = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
    else:
        outer = {}
        tower_keys["out_hidden_size"] = text_keys["hidden_size"]
        processor = {"size": {"shortest_edge": 256, "longest_edge": 9000}, "patch_size": 4, "merge_size": 2}
    config = AutoConfig.for_model(
        model_type,
        text_config=text_keys,
        vision_config=tower_keys,
        image_token_id=tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
        tie_word_embeddings=text_keys.get("tie_word_embeddings", False),
        **outer,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 1, len(parameter))
        elif parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    routers.make_decisive(model)
    model.save_pretrained(folder, save_original_format=False)
    if model_type == "qwen3_vl_moe":
        checkpoints.edit_tensors(folder, transpose_experts)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | _COLOURS))
    return folder


def transpose_experts(tensors):
    for name in tensors:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = tensors[name].transpose(1, 2).contiguous()


def picture(width, height, seed=0):
    """Blotches of colour, which survive resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(width, height, seed=0):
    return file_of(picture(width, height, seed))


def rotated_jpeg(image):
    """As a phone stores a photo that was taken upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def prompt_with(text, *files):
    return {"prompt": text, "multi_modal_data": {"image": list(files)}}


def mixed_prompts():
    """With an image at the start, at the end and twice, several of different shapes, and text alone."""
    wide, tall, small = png(90, 41), png(33, 70, seed=1), png(9, 7, seed=2)
    return [
        prompt_with(f"{IMAGE_TOKEN} the quick brown fox", wide),
        prompt_with("jumps over a lazy dog, and then"),
        prompt_with(f"the {IMAGE_TOKEN} other {IMAGE_TOKEN}, those {IMAGE_TOKEN}", tall, small, tall),
        prompt_with(f"a {IMAGE_TOKEN} dog", small),
    ]


def opened(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


@lru_cache(maxsize=2)
def model_of(folder, dtype="float32"):
    """float32 arithmetic on the weights as `dtype` holds them."""
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    for name, parameter in model.named_parameters():
        if not name.endswith(("A_log", "dt_bias")):
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    return model


def inputs_of(folder, prompt):
    """The token ids with those of the images, and the model's other inputs."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = prompt["prompt"]
    images = [opened(file) for file in prompt["multi_modal_data"]["image"]]
    if not images:
        return tokenizer.encode(text), {}
    if json.loads((folder / "config.json").read_text())["model_type"] == "idefics3":
        processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 9)
        inputs = dict(processor(images=[images], text=[text], return_tensors="pt"))
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}
    # Qwen's whole processor needs torchvision, for videos.
    inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    first, *others = text.split(IMAGE_TOKEN)
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join(IMAGE_TOKEN * count + rest for count, rest in zip(counts, others, strict=True))
    return tokenizer.encode(text), inputs


@torch.no_grad()
def logits(folder, dtype, prompt, answer_ids=()):
    """Returns the prompt's token ids, and the logits at each of those and at the answer's."""
    model = model_of(folder, dtype)
    token_ids, inputs = inputs_of(folder, prompt)
    if "image_grid_thw" in inputs:
        of_images = [int(each == model.config.image_token_id) for each in token_ids]
        inputs["mm_token_type_ids"] = torch.tensor([of_images + [0] * len(answer_ids)])
    model.model.rope_deltas = None
    # transformers would take a placeholder in an answer for a part of an image.
    embeddings = model.get_input_embeddings()
    with_answer = torch.tensor([[*token_ids, *answer_ids]])
    masked = torch.tensor([token_ids + [2] * len(answer_ids)])
    with embeddings.register_forward_hook(lambda module, *_: module.weight[with_answer]):
        return token_ids, model(masked, **inputs).logits[0]


def check_completion(folder, dtype, share, prompt, completion):
    """Teacher-forced: the reported logprobs agree, and each token is the best one or ties with it."""
    token_ids, every_row = logits(folder, dtype, prompt, completion.token_ids[:-1])
    assert completion.num_prompt_tokens == len(token_ids)
    expected = every_row[len(token_ids) - 1 :]
    allowed = 2 * share * expected.abs().max()
    steps = zip(expected.log_softmax(-1), completion.token_ids, completion.logprobs, strict=True)
    for logprobs, token_id, reported in steps:
        ours = torch.tensor([entry.logprob for entry in reported.values()])
        error = max((ours - logprobs[list(reported)]).abs().max(), logprobs.max() - logprobs[token_id])
        if not error <= allowed:
            raise oracle.MismatchError(
                f"token {token_id} is off by {error:.3g}, and {allowed:.3g} is allowed"
            )


def check_engine(llm, folder, dtype="float32", share=oracle.TOLERANCES["float32"]):
    prompts = mixed_prompts()
    for prompt, completion in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        check_completion(folder, dtype, share, prompt, completion)
