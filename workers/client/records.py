"""Giving the workers' reports to the script's own handlers. Runs on a helper thread, one report at a time."""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from workers.observe.notices import notify_once
from workers.observe.reports import Report
from workers.serialize import homes, streams

_MOST_REMEMBERED = 100_000


class Records:
    """One for a cluster, so that what several workers report is shown once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def deliver(self, report: Report, worker: int, echo: Callable[[str], None]) -> None:
        """`echo` shows text as that worker's standard error, which is where it goes if nothing else wants it."""
        if report["kind"] == "log":
            _log(report, worker, echo)
        elif report["kind"] == "warning":
            self._warn(report, worker, echo)
        elif report["kind"] == "drew":
            streams.reported.update(report["generators"])
        elif report["kind"] == "loguru":
            _log_with_loguru(report, worker, echo)
        else:
            notify_once(report["topic"], report["text"])

    def _warn(self, report: Report, worker: int, echo: Callable[[str], None]) -> None:
        if report["once"] in self._warned:
            return
        if len(self._warned) >= _MOST_REMEMBERED:
            self._warned.clear()
        if report["once"] is not None:
            self._warned.add(report["once"])
        found = (homes.at(sys.modules.get(module), tuple(name.split("."))) for module, name in report["categories"])
        category = next((one for one in found if isinstance(one, type) and issubclass(one, Warning)), Warning)
        message = category.__new__(category)
        message.args, vars(message)["worker"] = (report["message"],), worker
        # The worker has applied the filters. Given a file, `logging.captureWarnings` would pass the warning by.
        unclaimed = io.StringIO() if getattr(warnings.showwarning, "__module__", "").endswith("warnings") else None
        warnings.showwarning(message, category, report["filename"], report["lineno"], unclaimed)
        if unclaimed is not None and unclaimed.getvalue():
            echo(report["text"])


def _log_with_loguru(report: Report, worker: int, echo: Callable[[str], None]) -> None:
    def as_on_the_worker(record: dict[str, Any]) -> None:
        record.update(report["fields"])
        record["extra"].setdefault("worker", worker)

    if (loguru := sys.modules.get("loguru")) is None:
        echo(report["text"])
        return
    name, number = report["level"]
    level = name if name in loguru.logger._core.levels else number
    loguru.logger.patch(as_on_the_worker).log(level, "{}", report["message"])


def _log(report: Report, worker: int, echo: Callable[[str], None]) -> None:
    fields = report["fields"]
    record = logging.makeLogRecord(
        {"worker": worker} | fields | {"msg": fields["message"], "processName": f"worker {worker}"}
    )
    logger = logging.getLogger(record.name)
    if logger.hasHandlers() and report["filtered"]:  # by the same module's filter, on the worker
        logger.callHandlers(record)
    elif logger.hasHandlers():
        logger.handle(record)
    elif record.levelno >= logging.WARNING and not report["handled"]:
        echo(report["text"])
