from functools import cache, partial

import pytest

from tests.chat.answering import Speaker
from tests.chat.prompting import Chat, add_tags
from tests.support.checkpoints import write_byte_level_tokenizer


@pytest.fixture(scope="session")
def tagged_folder(tmp_path_factory):
    """A tokenizer that has the tags of every family."""
    folder = tmp_path_factory.mktemp("tagged")
    write_byte_level_tokenizer(folder)
    return add_tags(folder)


@pytest.fixture(scope="session")
def chat_with(tagged_folder):
    """Returns the Chat of a template's text."""
    return cache(partial(Chat, tagged_folder))


@pytest.fixture(scope="session")
def speaker_with(tmp_path_factory):
    """Returns the Speaker whose markers are "special" tokens, "added" ones, or "ordinary" text."""
    return cache(lambda markers_are: Speaker(tmp_path_factory.mktemp(markers_are), markers_are))


@pytest.fixture(scope="session")
def speaker(speaker_with):
    return speaker_with("special")
