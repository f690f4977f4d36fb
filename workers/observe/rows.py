"""Workers as rows of a table, for `workers top` and for notebooks."""

from collections.abc import Sequence

from workers.observe.amounts import duration, printable, size
from workers.observe.stacks import call_text
from workers.protocol.views import WorkerView

WORKER_HEADING = ("worker", "host", "state", "running", "for", "cpu", "memory")
_WORKERS_A_SECOND = 500


def pause(workers: Sequence[WorkerView], least: float) -> float:
    """Seconds until the next look. Each look asks every worker, so a large cluster is looked at less often."""
    return max(least, len(workers) / _WORKERS_A_SECOND)


def of_worker(worker: WorkerView) -> tuple[str, ...]:
    return (
        str(worker.id),
        printable(worker.host),
        worker.state,
        call_text(worker.function, worker.item) if worker.function else "",
        "" if worker.seconds is None else duration(worker.seconds),
        "" if worker.cpu is None else f"{worker.cpu:.0%}" + (f"/{worker.cpus}" if worker.cpus > 1 else ""),
        size(worker.memory) if worker.memory else "",
    )


def most_telling(workers: Sequence[WorkerView], count: int) -> Sequence[WorkerView]:
    """All, if they fit. Otherwise those in trouble, and then those that have been at one item longest."""
    if len(workers) <= count:
        return workers
    return sorted(workers, key=lambda one: (one.state not in ("silent", "debugging"), -(one.seconds or 0)))[:count]
