"""Needs: what one call or item takes of the workers."""

import dataclasses
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from workers.client.options import Duration, seconds
from workers.protocol.needs import Need


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What one call or item takes of the workers.

    Give it as `needs=` of a map, or as `where` of a call. If one worker is too small, the work takes several.

    Args:
        cpus, gpus, memory: of one host. Memory is text, such as `"8G"`.
        time: how long it will run, in seconds or as `"3h"`. It is no limit: see `timeout`.
        ranks: for `mpiexec` or `srun`. The first three are then for each rank, and the ranks may span hosts.

    Raises:
        TypeError, ValueError: an amount makes no sense.

    Order:
        - The largest item that fits starts first. The oldest is passed over at most twice for each worker, and then
          free workers wait for it. `workers top` shows what it waits for.
        - Where `time` or out-of-date results tell how long items take, the longest start first, except in `pimap`.
        - In a group with `replace=True` or `adapt`, a worker with too little time left makes way for its successor at
          once.

    Limits:
        - A worker with no `memory=` counts as having its share of the host's, by CPUs. Only a scheduler enforces
          memory.
        - An item that combines GPUs gets a fresh runner. So does the next item, unless that worker keeps values.
        - NumPy follows the thread limit where the worker has threadpoolctl. Polars and other pools that are fixed at
          import do not.
        - A call that a worker makes cannot have needs, nor can a detached map.
    """

    __module__ = "workers"
    cpus: int | None = None
    gpus: int | None = None
    memory: str | None = None
    time: Duration | None = None
    ranks: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("cpus", 1), ("gpus", 0), ("ranks", 1)):
            if (count := getattr(self, name)) is not None and (
                isinstance(count, bool) or not hasattr(count, "__index__")
            ):
                raise TypeError(f"{name} must be a whole number, not {count!r}")
            if count is not None and count < least:
                raise ValueError(f"{name} must be at least {least}, not {count}")
        memory = 0 if self.memory is None else import_module("managers.units").parse_size("memory", self.memory)
        time = 0.0 if self.time is None else seconds("time", self.time)
        vars(self)["_need"] = Need(int(self.cpus or 0), int(self.gpus or 0), memory, int(self.ranks or 0), time)


def plain_need(needs: Needs) -> Need:
    need: Need = vars(needs)["_need"]
    return need


def for_items(needs: Any) -> Callable[[Sequence[Any]], Need] | None:
    """A map's `needs=` as a function from an item's arguments to its need. Raises TypeError."""
    if needs is None or isinstance(needs, Needs):
        return None if needs is None else lambda args: plain_need(needs)
    if not callable(needs) or isinstance(needs, type):
        raise TypeError(
            f"needs takes a Needs, such as Needs(cpus=4), or a function of an item's arguments, not {needs!r}"
        )

    def need_of(args: Sequence[Any]) -> Need:
        if not isinstance(found := needs(*args), Needs | None):
            raise TypeError(f"The function that was given as needs= must return a Needs, not {found!r}")
        return Need() if found is None else plain_need(found)

    return need_of
