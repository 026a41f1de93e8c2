"""Spares Python's garbage collector its walks through torch's objects, which last as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off around slow imports, then moves all objects to its oldest generation."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with present_objects_frozen():
            if was_on:
                gc.enable()


@contextmanager
def present_objects_frozen() -> Iterator[None]:
    """Hides the objects that exist now from the garbage collector, until the block ends."""
    ours = not gc.get_freeze_count()  # the program may have frozen some itself
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()
