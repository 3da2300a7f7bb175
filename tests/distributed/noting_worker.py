"""A worker that prints the name of each collective that it issues."""

import sys
from functools import partial

import torch

from npu_runtime.cli.main import main
from npu_runtime.platforms import group


class NotedCollectives:
    def __init__(self, note):
        self._note = note

    def __getattr__(self, name):
        self._note(name)
        return getattr(torch.ops._c10d_functional, name)


if __name__ == "__main__":
    group._collectives = NotedCollectives(partial(print, flush=True))
    sys.exit(main())
