"""How often a head's first draft is accepted at a temperature, by the way that the draft is chosen."""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F  # noqa: N812
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import markdown_table
from npu_runtime import LLM, SamplingParams
from npu_runtime.speculation.head_format import HeadConfig
from npu_runtime.training.head import TrainableHead
from npu_runtime.triton.repository import default_config

_COLUMNS = ["The likeliest token", "Drawn with the request's number", "Drawn with the best possible coupling"]


class Head:
    """A head of version 2 from `train-mtp`, over a whole text at once."""

    def __init__(self, folder: Path) -> None:
        self._config = HeadConfig.read(folder)
        self._tensors = load_file(folder / "model.safetensors")
        self._layers = TrainableHead(self._config)
        self._layers.load_state_dict(self._tensors, strict=False)

    def logits(self, token_ids: Tensor, states: tuple[Tensor, ...]) -> Tensor:
        """Row i guesses the model's logits after token i + 1."""
        tapped = torch.stack([states[tap][0, :-1] for tap in self._config.taps], dim=1)
        hidden = self._layers.initial_hidden(states[-1][0, :-1], tapped)
        embeddings = self._tensors["embed_tokens.weight"][token_ids[1:]].float()
        guesses, _ = self._layers(embeddings[None], hidden[None], torch.arange(len(hidden)))
        offsets = self._tensors["d2t"]
        logits = torch.full((len(hidden), self._config.vocab_size), -torch.inf)
        logits[:, offsets + torch.arange(len(offsets))] = guesses[0] @ self._tensors["lm_head.weight"].T
        return logits


def acceptance(model: Tensor, head: Tensor) -> Tensor:
    """From the two [rows, vocabulary] distributions, the expected acceptance of each row in _COLUMNS."""
    likeliest = model.gather(1, head.argmax(1, keepdim=True))[:, 0]
    # A uniform number picks a token by the running sum, so both pick it where their intervals overlap.
    ends = torch.minimum(model.cumsum(1), head.cumsum(1))
    starts = torch.maximum(model.cumsum(1) - model, head.cumsum(1) - head)
    return torch.stack([likeliest, F.relu(ends - starts).sum(1), torch.minimum(model, head).sum(1)], dim=1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=default_config().model)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench as JSON lines")
    parser.add_argument("--head", type=Path, required=True, help="a folder from train-mtp")
    parser.add_argument("--count", type=int, default=24)
    arguments = parser.parse_args()
    lines = random.Random(0).sample(arguments.prompts.read_text("utf-8").splitlines(), arguments.count)
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    llm = LLM(arguments.model, max_model_len=4096)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [tokenizer.encode(llm.chat_prompt(chat), add_special_tokens=False) for chat in chats]
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    head = Head(arguments.head)
    rows = []
    for temperature in (0.7, 1.0):
        rates = []
        params = [
            SamplingParams(temperature=temperature, max_tokens=128, seed=n) for n in range(len(prompts))
        ]
        for prompt, answer in zip(prompts, llm.generate(prompts, params), strict=True):
            token_ids = torch.tensor([*prompt, *answer.token_ids])
            drafted = len(answer.token_ids)
            output = model(token_ids[None], output_hidden_states=True, logits_to_keep=drafted)
            both = (output.logits[0, :-1], head.logits(token_ids, output.hidden_states)[-drafted:-1])
            rates.append(acceptance(*((each.double() / temperature).softmax(1) for each in both)))
        every = torch.cat(rates)
        rows.append([str(temperature), f"{len(every):,}", *(f"{rate:.1%}" for rate in every.mean(0))])
    print(markdown_table(["Temperature", "Drafts", *_COLUMNS], rows))


if __name__ == "__main__":
    main()
