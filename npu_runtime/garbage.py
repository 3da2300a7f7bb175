"""Spares a start the time that Python's garbage collector spends on large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python 3.12 starts with a few hundred frozen objects of its own.
_MOST_FROZEN_BY_PYTHON = 1000


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports, which make many lasting objects that the collector would search again and again."""
    # A program that has set the collector up in its own way keeps that.
    if not gc.isenabled() or gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # These two calls move all objects to the oldest generation, without searching them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
