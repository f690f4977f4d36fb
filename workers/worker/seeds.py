"""Seeding the global generators of `random`, NumPy and PyTorch for each item of a map."""

import contextlib
import functools
import hashlib
import operator
import random
import sys
from collections.abc import Iterator
from typing import Any

from workers.snapshot import import_hooks
from workers.worker.running import current_call


def checked_seed(seed: Any) -> int | None:
    """A map's `seed` as a number. Equal SeedSequences give the same one, and each of their children another."""
    if seed is None:
        return None
    if (numpy := sys.modules.get("numpy.random")) is not None and isinstance(seed, numpy.SeedSequence):
        return sum(int(word) << 32 * place for place, word in enumerate(seed.generate_state(4)))
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be a whole number or a NumPy SeedSequence, not {seed!r}") from None


def seed_item(seed: int, index: int) -> int:
    """Seed the global generators for one item, and return the item's own seed."""
    own = int.from_bytes(hashlib.blake2b(f"{seed}:{index}".encode(), digest_size=8).digest())
    random.seed(own)
    if (numpy := _numpy_random()) is not None:
        numpy.seed([own & 0xFFFFFFFF, own >> 32, 1])  # both are Mersenne Twisters: the same key gives the same numbers
    if (torch := _torch()) is not None:
        torch.manual_seed(own)
    return own


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Restore the global generators after the block.

    Whatever runs in this process after the items, their caller perhaps, must not draw from their streams.
    """
    numpy = _numpy_random()
    state, numpy_state = random.getstate(), numpy and numpy.get_state(legacy=False)
    torch = _torch()
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(state)
        if numpy is not None:
            numpy.set_state(numpy_state)
        if torch is not None:
            torch.set_rng_state(torch_state)
        elif (torch := _torch()) is not None:
            torch.default_generator.seed()


def _torch() -> Any:
    """The torch module if it is already imported, as its import takes seconds.

    An item that imports it is seeded then.
    """
    _await_torch()
    return torch if hasattr(torch := sys.modules.get("torch"), "get_rng_state") else None


@functools.cache
def _await_torch() -> None:
    @contextlib.contextmanager
    def importing(_: object) -> Iterator[None]:
        yield
        if (call := current_call()) is not None and call.seed is not None and (torch := _torch()) is not None:
            torch.manual_seed(call.seed)

    import_hooks.watch("torch".__eq__, importing)


@functools.cache
def _numpy_random() -> Any:
    try:  # imported even if the function has not yet, since it may
        import numpy.random
    except ImportError:
        return None
    return numpy.random
