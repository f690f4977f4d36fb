"""Watch a running cluster: its jobs, maps, workers and last errors. Ctrl-C leaves, and the cluster goes on."""

import argparse
import contextlib
import json
import sys
import time
from typing import Any

from rich.console import Console
from rich.live import Live

from workers.cli import reaching
from workers.cli.top_screen import screen
from workers.client.base import Reply
from workers.client.onlooker import Onlooker
from workers.errors import WorkersError
from workers.observe import rows
from workers.protocol import requests
from workers.protocol.views import Overview

_JSON_VERSION = 1
_INTERVAL = 1.0
_LINES_ONCE = 50
_REQUEST = requests.ShowOverview(None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reaching.add_arguments(parser)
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


def _follow(cluster: Onlooker, overview: Overview, console: Console) -> None:
    with Live(console=console, screen=True, auto_refresh=False) as live, contextlib.suppress(WorkersError):
        while True:
            live.update(screen(cluster.name, overview, *console.size), refresh=True)
            time.sleep(rows.pause(overview.workers, _INTERVAL))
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
