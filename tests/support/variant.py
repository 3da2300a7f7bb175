"""The recipe for one small random checkpoint."""

import json
from collections.abc import Callable
from typing import NamedTuple

from transformers import AutoConfig, AutoModelForCausalLM


def build_text_model(model_type, keys):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys))


def save_as_transformers_does(model, folder):
    model.save_pretrained(folder)


def rewrite_config(folder, rewrite):
    path = folder / "config.json"
    path.write_text(json.dumps(rewrite(json.loads(path.read_text()))))


class Variant(NamedTuple):
    model_type: str
    # The keys of config.json that differ from those which all variants share.
    keys: dict
    build: Callable = build_text_model
    # It writes the config and the weights. A variant has its own if its releases use another layout.
    save: Callable = save_as_transformers_does
