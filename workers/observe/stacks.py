"""Workers as text: their stacks, with equal ones merged, and their rows in a table."""

import itertools
import linecache
import re
from collections.abc import Sequence

from workers.observe.text import counted, duration, printable, size
from workers.protocol.views import ErrorView, Frame, Stack, WorkerView

# What workers are executing, as text, with equal stacks merged.

_WORKERS_NAMED, _PLACES_NAMED, _FRAMES_SHOWN = 4, 5, 20
_INSTALLED = re.compile(r"^<frozen |[/\\](?:(?:site|dist)-packages|lib(?:64)?[/\\]python3[.\dt]*|Lib)[/\\]")


def call_text(function: str, item: int | None) -> str:
    return printable(function) + ("" if item is None else f" item {item}")


def error_text(error: ErrorView) -> str:
    where = [call_text(error.function, error.item)] if error.function else []
    where += [f"worker {error.worker}"] if error.worker else []
    return f"{' on '.join(where)}: {printable(error.text)}"


def full_stacks(stacks: Sequence[Stack]) -> str:
    """A line that sums up, then each stack once, with its workers. The source lines are those that this process has."""
    if not stacks:
        return "There are no workers."
    places = _grouped(stacks, by_whole_stack=False)
    counts = [
        f"{counted(len(alike), 'worker') if not at else len(alike)} {_place(alike[0])}"
        for at, alike in enumerate(places)
    ]
    summary = "; ".join(counts[:_PLACES_NAMED]) + _more(sum(map(len, places[_PLACES_NAMED:])), "; {} elsewhere")
    busy = [alike for alike in _grouped(stacks, by_whole_stack=True) if alike[0].worker.function]
    rest = [f"{_place(alike[0])}: {_ids(alike)}" for alike in places if not alike[0].worker.function]
    return "\n\n".join([summary, *map(_section, busy), *rest])


def brief_stacks(stacks: Sequence[Stack]) -> str:
    """The few longest-running stacks, each with its top frames, as text for a notice."""
    longest = sorted(stacks, key=lambda stack: -(stack.worker.seconds or 0))
    lines = []
    for stack in longest[:_WORKERS_NAMED]:
        top = dict.fromkeys([*stack.frames[:1], *(_own_frames(stack.frames)[:2])])
        where = f"at {', called from '.join(f'{_short(frame)} in {printable(frame[2])}' for frame in top)}"
        lines += [f"  {_activity(stack)}", f"    {where if top else _place(stack)}"]
    return "\n".join(lines) + _more(len(stacks) - _WORKERS_NAMED, "\n  and {} more: see worker_stacks()")


def _grouped(stacks: Sequence[Stack], *, by_whole_stack: bool) -> list[list[Stack]]:
    """The stacks grouped by place, or by all their frames. The largest group of busy workers comes first."""
    groups: dict[object, list[Stack]] = {}
    for stack in stacks:
        groups.setdefault((_place(stack), by_whole_stack and tuple(stack.frames)), []).append(stack)
    return sorted(groups.values(), key=lambda alike: (not alike[0].worker.function, -len(alike)))


def _place(stack: Stack) -> str:
    if stack.worker.state == "silent":
        return "not answering"
    if stack.worker.state == "debugging":
        return "in the debugger"
    if stack.frames:
        return f"at {_short((_own_frames(stack.frames) or stack.frames)[0])}"
    if stack.worker.function:
        return f"in {printable(stack.worker.function)}, with no Python frame to show"
    return stack.worker.state


def _own_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not _INSTALLED.search(frame[0])]


def _short(frame: Frame) -> str:
    name = re.split(r"[/\\]", frame[0])[-1]
    return f"{printable(name)}:{frame[1]}"


def _section(alike: list[Stack]) -> str:
    longest = sorted(alike, key=lambda stack: -(stack.worker.seconds or 0))
    lines = [f"{counted(len(alike), 'worker')} {_place(alike[0])}"]
    lines += [f"  {_activity(stack)}" for stack in longest[:_WORKERS_NAMED]]
    if rest := longest[_WORKERS_NAMED:]:
        lines.append(f"  and {_ids(rest)}, for up to {duration(rest[0].worker.seconds or 0)}")
    if left_out := len(alike[0].frames[_FRAMES_SHOWN:]):
        lines.append(f"    ({left_out} outer frames are left out)")
    for file, line, function in reversed(alike[0].frames[:_FRAMES_SHOWN]):
        lines.append(printable(f'    File "{file}", line {line}, in {function}'))
        if source := linecache.getline(file, line).strip():
            lines.append(printable(f"      {source}"))
    return "\n".join(lines)


def _activity(stack: Stack) -> str:
    worker = stack.worker
    call = call_text(worker.function or "", worker.item)
    gil = ", holding the GIL" * stack.holds_gil
    return f"{call} on worker {worker.id} ({printable(worker.host)}) for {duration(worker.seconds or 0)}{gil}"


def _ids(stacks: Sequence[Stack]) -> str:
    ids = sorted(stack.worker.id for stack in stacks)
    runs = [[one for _, one in run] for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"worker{'s' * (len(ids) > 1)} {', '.join(spans[:8])}" + _more(sum(map(len, runs[8:])), " and {} more")


def _more(count: int, template: str) -> str:
    return template.format(count) if count > 0 else ""


# Workers as rows of a table, for `workers top` and for notebooks.

WORKER_HEADING = ("worker", "host", "state", "running", "for", "cpu", "memory")
_WORKERS_A_SECOND = 500


def seconds_between_looks(workers: Sequence[WorkerView], least: float) -> float:
    """Seconds until the next look. Each look asks every worker, so a large cluster is looked at less often."""
    return max(least, len(workers) / _WORKERS_A_SECOND)


def worker_row(worker: WorkerView) -> tuple[str, ...]:
    return (
        str(worker.id),
        printable(worker.host),
        f"held by {worker.held_by}" if worker.state == "held" else worker.state,
        call_text(worker.function, worker.item) if worker.function else "",
        "" if worker.seconds is None else duration(worker.seconds),
        "" if worker.cpu is None else f"{worker.cpu:.0%}" + (f"/{worker.cpus}" if worker.cpus > 1 else ""),
        size(worker.memory) if worker.memory else "",
    )


def most_telling(workers: Sequence[WorkerView], count: int) -> Sequence[WorkerView]:
    """The workers to show: all if they fit, or else those in trouble and then those longest at one item."""
    if len(workers) <= count:
        return workers
    return sorted(workers, key=lambda one: (one.state not in ("silent", "debugging"), -(one.seconds or 0)))[:count]
