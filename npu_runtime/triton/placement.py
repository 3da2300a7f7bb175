"""Gives each instance of a model its devices. Triton cannot see NPUs, so model.json places them."""

import json
from typing import Any

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError


def count_instances(model_config: dict[str, Any]) -> int:
    return sum(
        group["count"] * (len(group["gpus"]) if group["kind"] == "KIND_GPU" else 1)
        for group in model_config["instance_group"]
    )


def place_instance(config: EngineConfig, args: dict[str, str]) -> EngineConfig:
    """`args` are those of `TritonPythonModel.initialize`."""
    if args["model_instance_kind"] == "GPU":
        if config.device_ids:
            raise ConfigError(
                "'device_ids' in model.json needs an instance group of KIND_MODEL, not KIND_GPU"
            )
        if config.world_size > 1:
            raise ConfigError(
                "an engine with several ranks needs an instance group of KIND_MODEL, not KIND_GPU"
            )
        return config.model_copy(update={"device_ids": (int(args["model_instance_device_id"]),)})
    groups = json.loads(args["model_config"])["instance_group"]
    instances = [
        f"{group['name']}_{number}"
        for group in groups
        if group["kind"] != "KIND_GPU"
        for number in range(group["count"])
    ]
    if config.nnodes > 1 and len(instances) > 1:
        raise ConfigError("an engine on several hosts needs an instance count of 1 in config.pbtxt")
    each = config.ranks_per_node
    device_ids = config.device_ids or tuple(range(len(instances) * each))
    if len(device_ids) != len(instances) * each:
        raise ConfigError(
            f"model.json: 'device_ids' has {len(device_ids)} entries, "
            f"but the instance count in config.pbtxt is {len(instances)}; each instance takes {each}"
        )
    first = instances.index(args["model_instance_name"]) * each
    return config.model_copy(update={"device_ids": device_ids[first : first + each]})
