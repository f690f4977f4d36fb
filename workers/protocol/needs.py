"""What a call needs, and what a worker has. A message turns each of these into a plain tuple."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Need(NamedTuple):
    """What a call needs, where 0 stands for nothing in particular. With `ranks`, the first three are for each rank."""

    cpus: int = 0
    gpus: int = 0
    memory: int = 0
    ranks: int = 0
    seconds: float = 0.0

    @property
    def shape(self) -> "Need":
        """The need without its time: all that says which workers it takes."""
        return self._replace(seconds=0.0)

    def __str__(self) -> str:
        counts = [
            f"{count} {noun}{'s' * (count > 1)}" for count, noun in ((self.cpus, "CPU"), (self.gpus, "GPU")) if count
        ]
        each = " and ".join([*counts, *([f"{math.ceil(self.memory / 2**20)} MiB"] if self.memory else [])])
        if self.ranks:
            return f"{self.ranks} rank{'s' * (self.ranks > 1)}" + (f" of {each}" if each else "")
        return each or "a worker"


class HostShare(NamedTuple):
    """A worker's part of its host."""

    cpus: int = 1
    gpus: float = 0.0
    """The worker's GPUs. Less than 1 if it shares one."""
    memory: int = 0
    job: str = ""
    """The worker's job, if a scheduler confines it. Then it can lend its part only within that job."""
    ends_at: float = math.inf
    """When the worker ends, on the coordinator's clock. The worker itself sends the seconds that are left."""
    node: str = ""
    """The name of the worker's host, for a launcher."""
    cores: Sequence[int] = ()
    """The cores that the worker may run on."""
    devices: Mapping[str, str] = {}
    """The variables that name the worker's GPUs."""


def ranks_on(need: Need, shares: Sequence[HostShare]) -> int:
    """How many times over these workers of one host meet the need."""
    has = sum(one.cpus for one in shares), sum(one.gpus for one in shares), sum(one.memory for one in shares)
    return min(
        int(amount / wanted + 1e-9) for amount, wanted in zip(has, (need.cpus or 1, *need[1:3]), strict=True) if wanted
    )


def need_from(plain: Any) -> Need | None:
    return None if plain is None else Need(*plain)
