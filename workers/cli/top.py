"""Watch a running cluster: its jobs, maps, workers and last errors. Ctrl-C leaves, and the cluster goes on.

It redraws about every second, and less often above 500 workers. If the workers do not fit on the screen, it first
lists those that are silent or in the debugger, then those that have been at one item longest. CPU is in percent of one
CPU. A map appears after half a second.
"""

import argparse
import collections
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from workers.cli import reaching
from workers.cli.reaching import MonitorClient
from workers.client.base import Reply
from workers.errors import WorkersError
from workers.observe import stacks
from workers.observe.stacks import error_text
from workers.observe.text import counted, duration, printable, size
from workers.protocol import requests
from workers.protocol.views import ErrorView, JobView, MapView, Overview, WorkerView

# One view of a cluster, laid out to fit a terminal however many workers it has.

_STYLES = {"busy": "green", "running": "green", "idle": "dim", "silent": "bold red", "debugging": "magenta"}
_WIDEST = 120


def screen(name: str, overview: Overview, width: int, height: int) -> RenderableType:
    width, most = min(width, _WIDEST), max(1, height // 8)
    above = [_jobs(overview.jobs, most, width), _maps(overview.maps, most, width)]
    below = [_errors(overview.errors[:most], width)]
    heading = _heading(name, overview)
    room = height - len(heading) - sum(table.row_count + 2 for table in above + below if table.row_count) - 2
    shown = stacks.most_telling(overview.workers, max(1, room - (len(overview.workers) > room)))
    workers = _workers(shown, width)
    if left_out := len(overview.workers) - len(shown):
        workers.caption = Text(f"and {left_out:,} more, idle or at their item for less long", "dim")
    tables = (part for table in (*above, workers, *below) if table.row_count for part in (Text(), table))
    return Group(*heading, *tables)


def _heading(name: str, overview: Overview) -> list[Text]:
    workers = overview.workers
    states = collections.Counter(worker.state for worker in workers).most_common()
    title = f"{printable(name)}, up {duration(overview.age)}. {counted(len(workers), 'worker')}"
    used = sum(worker.cpu or 0 for worker in workers), sum(worker.cpus for worker in workers)
    memory = size(sum(worker.memory or 0 for worker in workers))
    return [
        _cell(title + ": " * bool(states) + ", ".join(f"{count:,} {state}" for state, count in states), "bold"),
        _cell(
            f"{used[0]:,.1f} of {counted(used[1], 'CPU')} in use, {memory} of memory."
            f" Calls and batches in the queue: {overview.queued_calls:,}"
        ),
        *(Text(printable(text), "yellow") for text in overview.waits[:3]),
    ]


def _jobs(jobs: Sequence[JobView], most: int, width: int) -> Table:
    """The table of jobs. Those that are alike share a row, and those that keep the user waiting come first."""
    alike: dict[tuple[str, ...], list[JobView]] = {}
    for job in sorted(jobs, key=lambda job: not job.awaited):
        alike.setdefault((job.manager, job.state, job.reason), []).append(job)
    table = _table(width, "job", "state", ">workers", ">time left", "*manager, or why it waits")
    for (manager, state, reason), group in list(alike.items())[:most]:
        here, awaited = sum(job.workers for job in group), sum(job.awaited for job in group)
        left = [job.time_left for job in group if job.time_left is not None]
        table.add_row(
            _cell(_shortened(group[0].id, 16) + (f" +{len(group) - 1}" if len(group) > 1 else "")),
            _cell(state, _STYLES.get(state, "yellow")),
            _cell(f"{here}/{here + awaited}" if awaited else str(here)),
            _cell(duration(min(left)) if left else ""),
            _cell(reason or manager),
        )
    if left_out := sum(map(len, list(alike.values())[most:])):
        table.add_row(_cell(f"{left_out} more", "dim"))
    return table


def _maps(maps: Sequence[MapView], most: int, width: int) -> Table:
    table = _table(width, "map", "*", ">done", ">failed", ">rate", ">to go")
    for one in maps[:most]:
        is_complete = one.total in (None, one.done + one.failed)
        to_go = "" if one.time_to_go is None else duration(one.time_to_go)
        table.add_row(
            _cell(_shortened(one.function, 20)),
            ProgressBar(one.total, one.done + one.failed, complete_style="green") if one.total else "",
            _cell(f"{one.done:,}" + (f"/{one.total:,}" if one.total else "")),
            _cell(f"{one.failed:,}" if one.failed else "", "red"),
            _cell(_rate(one.rate)),
            _cell(("done" if is_complete else "stopped") if one.has_ended else to_go),
        )
    return table


def _workers(workers: Sequence[WorkerView], width: int) -> Table:
    table = _table(width, *map(str.__add__, (">", "", "", "*", ">", ">", ">"), stacks.WORKER_HEADING))
    for worker in workers:
        number, host, state, running, *rest = stacks.worker_row(worker)
        host = _shortened(host.partition(".")[0] if host[:1].isalpha() else host, 15)
        item = "" if worker.item is None else f" item {worker.item}"  # which must not be what is cut off
        running = _shortened(running.removesuffix(item), max(8, width - 44 - len(host) - len(item))) + item
        table.add_row(
            *map(_cell, (number, host)), _cell(state, _STYLES.get(state, "yellow")), *map(_cell, (running, *rest))
        )
    return table


def _errors(errors: Sequence[ErrorView], width: int) -> Table:
    table = _table(width, ">ago", "*last errors")
    for error in errors:
        table.add_row(_cell(duration(error.age)), _cell(error_text(error), "red"))
    return table


def _table(width: int, *headings: str) -> Table:
    """An empty table. A heading that starts with > is of numbers. The one with * takes the room that is left."""
    columns = (
        Column(
            heading.lstrip(">*").upper(),
            justify="right" if heading.startswith(">") else "left",
            ratio=1 if heading.startswith("*") else None,
            no_wrap=True,
        )
        for heading in headings
    )
    return Table(*columns, box=None, pad_edge=False, width=width, header_style="bold cyan", caption_justify="left")


def _cell(text: str, style: str = "") -> Text:
    """A table's cell. It is a Text, so that brackets in it are not taken for markup."""
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"..{text[2 - most :]}"


def _rate(per_second: float) -> str:
    rate, unit = next(
        ((per_second * n, unit) for n, unit in ((1, "s"), (60, "min")) if per_second * n >= 1), (per_second * 3600, "h")
    )
    return f"{rate:,.{int(rate < 100)}f}/{unit}" if rate else ""


# The command

_JSON_VERSION = 1
_INTERVAL = 1.0
_LINES_ONCE = 50
_REQUEST = requests.ShowOverview(None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reaching.add_cluster_arguments(parser)
    parser.add_argument("--once", action="store_true", help="print one view and end, as when the output is no terminal")
    parser.add_argument("--json", action="store_true", help="print one view as JSON, with every worker")


def run(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False)
    with contextlib.closing(reaching.reach(arguments)) as cluster:
        overview = Overview.of(reaching.ask(cluster, _REQUEST))
        if arguments.json:
            print(json.dumps(_record(cluster.name, overview), indent=2))
        elif arguments.once or not sys.stdout.isatty() or console.is_dumb_terminal:
            console.print(screen(cluster.name, overview, console.width, _LINES_ONCE))
        else:
            with contextlib.suppress(KeyboardInterrupt):
                _follow(cluster, overview, console)
    return 0


def _follow(cluster: MonitorClient, overview: Overview, console: Console) -> None:
    with Live(console=console, screen=True, auto_refresh=False) as live, contextlib.suppress(WorkersError):
        while True:
            live.update(screen(cluster.name, overview, *console.size), refresh=True)
            time.sleep(stacks.seconds_between_looks(overview.workers, _INTERVAL))
            cluster.send(reply := Reply(), _REQUEST)
            while not reply.wait(3 * _INTERVAL):
                live.update(screen(f"{cluster.name} (not answering)", overview, *console.size), refresh=True)
            overview = Overview.of(reply.result())
    console.print(screen(f"{cluster.name} (ended)", overview, console.width, console.height - 1))


def _record(name: str, overview: Overview) -> dict[str, Any]:
    parts = {
        part: [one._asdict() for one in value] if isinstance(value, list) else value
        for part, value in overview._asdict().items()
    }
    return {"version": _JSON_VERSION, "cluster": name, **parts}
