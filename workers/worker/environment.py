"""A worker's environment: what its manager granted, how it starts another Python, and the variables that calls lose."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

# What the manager granted this worker, as told in its environment. docs/sites.md lists the variables.

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


@dataclass(frozen=True)
class Grant:
    count: int
    job: str | None
    slot: int | None
    local_rank: int
    cpus: int
    gpus: int | None
    workers_per_gpu: int
    memory: int | None
    deadline: float | None
    warn_before: float
    grace: float
    patience: float | None
    """How long to try for the driver, which is watching this worker's output. None if it was started by hand."""

    @classmethod
    def take_from_environment(cls) -> "Grant":
        """Read the grant and remove its variables, so that workers which a call starts are not misled by them."""

        def take(name: str) -> str | None:
            return os.environ.pop(f"WORKERS_{name}", None) or None

        def number(name: str) -> float | None:
            text = take(name)
            return None if text is None else float(text)

        def whole(name: str) -> int | None:
            value = number(name)
            return None if value is None else int(value)

        cpus, count, grace = whole("CPUS") or 1, take("COUNT") or "1", number("GRACE")
        return cls(
            count=max(1, _usable_cpus() // cpus) if count == "auto" else int(count),
            job=take("JOB"),
            slot=whole("SLOT"),
            local_rank=whole("LOCAL_RANK") or 0,
            cpus=cpus,
            gpus=whole("GPUS"),
            workers_per_gpu=whole("PER_GPU") or 1,
            memory=whole("MEMORY"),
            deadline=number("DEADLINE"),
            warn_before=number("WARN_BEFORE") or 0.0,
            grace=5.0 if grace is None else grace,
            patience=number("PATIENCE"),
        )

    @property
    def scheduled(self) -> bool:
        """Whether a scheduler started this worker, and will end it."""
        return math.isinf(self.grace)

    @property
    def on_its_host(self) -> int:
        """About how many workers this host has, or has room for."""
        tasks = len(os.environ.get("SLURM_GTIDS", "").split(","))
        return self.count * tasks if self.scheduled else max(self.count, _usable_cpus() // self.cpus)

    def cap_threads(self) -> None:
        """Set each library's unset thread limit to OpenMP's number, which is by default that of the worker's CPUs."""
        chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, chosen if chosen.isdecimal() else str(self.cpus))

    def gpu_environment(self, sibling: int) -> dict[str, str]:
        """This worker's share of the visible GPUs. Raises ValueError if there are too few."""
        if self.gpus is None:
            return {}
        first = (self.local_rank + sibling) // self.workers_per_gpu * self.gpus
        visible = {name: os.environ[name].split(",") for name in GPU_VARIABLES if os.environ.get(name)}
        if not visible:  # nothing restricts this process, so the machine's GPUs count from 0
            return {GPU_VARIABLES[0]: ",".join(map(str, range(first, first + self.gpus)))}
        shares = {}
        for name, devices in visible.items():
            if self.scheduled and len(devices) == self.gpus:
                continue  # the scheduler has already given each task its own
            if len(devices) < first + self.gpus:
                each = self.gpus / self.workers_per_gpu
                raise ValueError(f"too few GPUs for {each:g} per worker: {name} is {os.environ[name]}")
            shares[name] = ",".join(devices[first : first + self.gpus])
        if "ROCR_VISIBLE_DEVICES" in shares:  # AMD's runtime applies the other lists to what that one leaves
            relative = {"HIP_VISIBLE_DEVICES": "HIP_VISIBLE_DEVICES" in visible}
            relative["CUDA_VISIBLE_DEVICES"] = os.path.exists("/dev/kfd")
            shares |= {name: ",".join(map(str, range(self.gpus))) for name, applies in relative.items() if applies}
        return shares


@contextlib.contextmanager
def exported(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


# Starting a new Python that finds the library where this one did.


def python_arguments(module: str, argument: str) -> list[str]:
    """The arguments that make a new interpreter call `spawned(argument)` in `module`."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import spawned; spawned(sys.argv[1])"
    return ["-u", "-c", program, argument, *sys.path]


# A call is a program of its own, though its worker may be one of many tasks of an srun.

LIGHTNING = "lightning_utilities.core.rank_zero"


def is_a_lone_task() -> bool:
    """Whether Slurm's task number is all that makes this process look like one task of many."""
    return "SLURM_PROCID" in os.environ and not {"SLURM_NTASKS", "RANK", "LOCAL_RANK"} & os.environ.keys()


@contextlib.contextmanager
def as_rank_zero(module: ModuleType) -> Iterator[None]:
    """Set Lightning's rank to 0 after its import.

    It takes SLURM_PROCID, and silently writes no logs unless that is 0.
    """
    yield
    if is_a_lone_task():
        module.rank_zero_only.rank = 0
