"""A call is a program of its own, though its worker may be one of many tasks of an srun."""

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType

LIGHTNING = "lightning_utilities.core.rank_zero"


def is_a_lone_task() -> bool:
    """Whether only Slurm's task number suggests otherwise."""
    return "SLURM_PROCID" in os.environ and not {"SLURM_NTASKS", "RANK", "LOCAL_RANK"} & os.environ.keys()


@contextlib.contextmanager
def as_rank_zero(module: ModuleType) -> Iterator[None]:
    """Lightning takes SLURM_PROCID for its rank, and silently writes no logs unless that is 0."""
    yield
    if is_a_lone_task():
        module.rank_zero_only.rank = 0
