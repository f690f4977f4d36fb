"""A group's table in a notebook, which keeps itself up to date."""

import sys
import threading
import time
from collections.abc import Callable
from html import escape
from typing import Any

from workers.driver.driver import Driver
from workers.errors import WorkersError
from workers.observe import stacks
from workers.protocol import requests
from workers.protocol.views import Overview
from workers.threads import OWN_THREADS

_INTERVAL = 2.0
_ROWS_SHOWN = 50
_latest: dict[str, Any] = {}
"""The one display of each group that is kept up to date."""


def show(driver: Driver, group: str, caption: Callable[[], str], plain: str) -> None:
    def look() -> tuple[dict[str, str], float | None]:
        """What to display, and when to look again."""
        try:
            overview = Overview.of(driver.ask(requests.ShowOverview(group)))
        except WorkersError:  # the group is closed, or its cluster
            return {"text/plain": f"{plain}, closed"}, None
        return {"text/plain": plain, "text/html": _html(overview, caption())}, stacks.seconds_between_looks(
            overview.workers, _INTERVAL
        )

    def follow(handle: Any, shown: dict[str, str], pause: float | None) -> None:
        while pause is not None and _is_latest(group, handle):
            time.sleep(pause)
            fresh, pause = look()
            if fresh != shown:
                handle.update(shown := fresh, raw=True)
        if _is_latest(group, handle):
            del _latest[group]

    display = sys.modules["IPython.display"].display
    if "ipykernel" not in sys.modules:
        display({"text/plain": plain}, raw=True)
        return
    first, pause = look()
    _latest[group] = handle = display(first, raw=True, display_id=True)
    threading.Thread(target=follow, args=(handle, first, pause), name=f"{OWN_THREADS}table", daemon=True).start()


def _is_latest(group: str, handle: object) -> bool:
    return _latest.get(group) is handle


def _html(overview: Overview, caption: str) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    shown = stacks.most_telling(overview.workers, _ROWS_SHOWN)
    caption += f"; {len(shown)} are shown" if len(shown) < len(overview.workers) else ""
    waits = [f"<p>Job {escape(job.id)} is {job.state}: {escape(job.reason)}</p>" for job in overview.jobs if job.reason]
    body = "".join(row("td", stacks.worker_row(worker)) for worker in shown)
    return (
        f"<table><caption>{escape(caption)}</caption>{row('th', stacks.WORKER_HEADING)}{body}</table>{''.join(waits)}"
    )
