"""A group's table in a notebook, which keeps itself up to date."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from html import escape
from typing import Any

from workers.client.driver import Driver
from workers.errors import WorkersError
from workers.observe import rows
from workers.protocol import requests
from workers.protocol.views import Overview
from workers.threads import OWN_THREADS

_INTERVAL = 2.0
_ROWS_SHOWN = 50
_latest: dict[str, Any] = {}
"""By group: the one display that is updated."""


def show(driver: Driver, group: str, caption: Callable[[], str], plain: str) -> None:
    def table() -> dict[str, str]:
        overview = Overview.of(driver.ask(requests.ShowOverview(group)))
        return {"text/plain": plain, "text/html": _html(overview, caption())}

    def follow(handle: Any, shown: dict[str, str]) -> None:
        with contextlib.suppress(WorkersError):  # the cluster is closed
            while _is_latest(group, handle):
                time.sleep(_INTERVAL)
                if (fresh := table()) != shown:
                    handle.update(shown := fresh, raw=True)
        if _is_latest(group, handle):
            del _latest[group]
            handle.update({"text/plain": f"{plain}, closed"}, raw=True)

    display = sys.modules["IPython.display"].display
    if "ipykernel" not in sys.modules or driver.closed:
        display({"text/plain": plain}, raw=True)
        return
    _latest[group] = handle = display(first := table(), raw=True, display_id=True)
    threading.Thread(target=follow, args=(handle, first), name=f"{OWN_THREADS}table", daemon=True).start()


def _is_latest(group: str, handle: object) -> bool:
    return _latest.get(group) is handle


def _html(overview: Overview, caption: str) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    shown = rows.most_telling(overview.workers, _ROWS_SHOWN)
    caption += f"; {len(shown)} are shown" if len(shown) < len(overview.workers) else ""
    waits = [f"<p>Job {escape(job.id)} is {job.state}: {escape(job.reason)}</p>" for job in overview.jobs if job.reason]
    body = "".join(row("td", rows.of_worker(worker)) for worker in shown)
    return f"<table><caption>{escape(caption)}</caption>{row('th', rows.WORKER_HEADING)}{body}</table>{''.join(waits)}"
