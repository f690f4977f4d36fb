"""Where log handlers write, so that a worker leaves to the driver what both would write to."""

import logging
import os
import sys
from typing import Any

from workers.observe import reports
from workers.serialize.pickling import ATOMS
from workers.shipping import project

Destination = tuple[str, str]
"""The name of a handler's logger, and where the handler writes."""
CONSOLE = "console"

drivers_destinations: tuple[Destination, ...] = ()


def destination_of(handler: logging.Handler) -> str:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    if getattr(handler, "stream", handler) in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return CONSOLE
    # What a handler keeps in memory, the process that has it may want to read.
    keeps = (
        isinstance(handler, logging.StreamHandler)
        or hasattr(handler, "buffer")
        or project.is_users(type(handler).__module__)
    )
    return f"{os.getpid()} {id(handler)}" if keeps else type(handler).__qualname__


def destinations() -> tuple[Destination, ...]:
    """Of all this process's handlers."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    found = {
        (logger.name, destination_of(handler))
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
    }
    return tuple(sorted(found))


def forward_loguru(loguru: Any, _: object, level: object) -> None:
    """A worker's records go to the script's sinks, in place of its own."""

    def send(message: Any) -> None:
        record = message.record
        fields = {name: record[name] for name in ("name", "module", "function", "line")}
        fields["extra"] = {
            str(key): one if type(one) in ATOMS - {bytes} else str(one) for key, one in record["extra"].items()
        }
        text = str(message).removesuffix("\n")
        reports.send(
            {
                "kind": "loguru",
                "level": [record["level"].name, record["level"].no],
                "fields": fields,
                "message": text,
                "text": f"{record['level'].name}: {text}\n",
            }
        )

    loguru.logger.remove()
    if isinstance(level, int):  # with no sink, the script's is infinite
        loguru.logger.add(send, level=level, format="{message}", colorize=False, backtrace=False, diagnose=False)
