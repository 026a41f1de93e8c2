"""Spares Python's garbage collector its walks through torch's objects, which last as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports. What they made then counts as old, and is not walked again on its way there."""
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
    ours = not gc.get_freeze_count()  # the program may have frozen some itself
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()
