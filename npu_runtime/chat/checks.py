"""Checks the settings for chats when a model loads."""

from npu_runtime.chat.defaults import configured_defaults
from npu_runtime.chat.formats import recognise
from npu_runtime.chat.template import ChatTemplate, TemplateFailedError
from npu_runtime.checkpoint.template_files import read_template_setting
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError


def check_chat_settings(config: EngineConfig) -> None:
    """Raises the ConfigError that the first chat would, before any time is spent on loading weights."""
    source = read_template_setting(config.chat_template) if config.chat_template else ""
    try:
        ChatTemplate(source, {})
    except TemplateFailedError as cause:
        raise ConfigError(f"'chat_template' is not valid Jinja: {cause}") from None
    recognise(source, config.tool_call_parser, config.reasoning_parser)
    configured_defaults(config)
