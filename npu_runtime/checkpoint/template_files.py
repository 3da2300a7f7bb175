"""Reads the setting `chat_template`, which is a file or a template's text."""

import os

from npu_runtime.config.paths import expand_path
from npu_runtime.errors import ConfigError
from npu_runtime.validation import parse_json_object, quote

_JINJA_OPENINGS = ("{{", "{%")


def read_template_setting(setting: str) -> str:
    """Returns the template's text, without a BOM and with plain line breaks."""
    path = expand_path(setting)
    # Unlike pathlib's, this never raises on an over-long name.
    if not os.path.isfile(path):  # noqa: PTH113
        if not _is_template(setting):
            raise ConfigError(f"'chat_template' is {quote(setting)}, which is no file and no Jinja template")
        return setting.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        text = path.read_text("utf-8-sig")
    except OSError as cause:
        raise ConfigError(f"'chat_template': cannot read {path}: {cause.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"'chat_template': {path} is not UTF-8 text") from None
    # tokenizer_config.json and chat_template.json hold a template under this key.
    if path.suffix.lower() == ".json":
        text = parse_json_object(text, f"'chat_template': {path}", ConfigError).get("chat_template", "")
    if not (isinstance(text, str) and _is_template(text)):
        raise ConfigError(f"'chat_template': {path} does not hold a Jinja template")
    return text


def _is_template(text: str) -> bool:
    return any(opening in text for opening in _JINJA_OPENINGS)
