"""Seeding the global generators of `random` and NumPy for each item of a map."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator
from typing import Any


def seed_item(seed: int, index: int) -> int:
    """Returns the item's own seed."""
    own = int.from_bytes(hashlib.blake2b(f"{seed}:{index}".encode(), digest_size=8).digest())
    random.seed(own)
    if (numpy := _numpy_random()) is not None:
        numpy.seed([own & 0xFFFFFFFF, own >> 32, 1])  # both are Mersenne Twisters: the same key gives the same numbers
    return own


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Whatever runs in this process after the items, their caller perhaps, must not draw from their streams."""
    numpy = _numpy_random()
    state, numpy_state = random.getstate(), numpy and numpy.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(state)
        if numpy is not None:
            numpy.set_state(numpy_state)


@functools.cache
def _numpy_random() -> Any:
    try:  # imported even if the function has not yet, since it may
        import numpy.random
    except ImportError:
        return None
    return numpy.random
