"""Makes an error name the flags that the user gave, where it names keys of model.json.

This works on the error's text, since many settings are refused only at the load, in Triton's process.
"""

import argparse
import re

from npu_runtime.cli.setting_flags import flag_of
from npu_runtime.config import EngineConfig
from npu_runtime.config.files import names_settings_file

# How errors refer to keys. In each form, the group is the key.
_SUBJECTS = re.compile(
    r"model\.json: '(\w+)'|in model\.json, '(\w+)'|model\.json, in '(\w+)'|'(\w+)' in model\.json"
    r"|'(hf_overrides|chat_template|generation_config|override_generation_config|\w+_parser)'"
)
# A second key that the first needs or conflicts with, or that is wrong too.
_OTHER_KEY = re.compile(r"(?<=needs )'(?!model')(\w+)'|(?<=at least )'(\w+)'|(?<=use )'(\w+)'|(?<=; )'(\w+)'")


def name_flags(message: str, arguments: argparse.Namespace) -> str:
    settings = getattr(arguments, "settings", None)
    if not settings:
        return message
    flagged = {key.partition(".")[0] for key in settings}
    if not names_settings_file(arguments.model or settings.get("model", "")):
        # There is no file, so a key that the error asks for is to be given as a flag too.
        flagged |= EngineConfig.model_fields.keys()

    def name_flag(found: re.Match[str]) -> str:
        key = next(filter(None, found.groups()))
        return flag_of(key) if key in flagged else found[0]

    return _OTHER_KEY.sub(name_flag, _SUBJECTS.sub(name_flag, message))
