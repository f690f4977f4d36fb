"""Where log handlers write, so that a worker leaves to the driver what both would write to."""

import logging
import os
import sys

from workers.shipping import project

Destination = tuple[str, str]
"""The name of a handler's logger, and where the handler writes."""
CONSOLE = "console"

drivers_destinations: frozenset[Destination] = frozenset()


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


def destinations() -> frozenset[Destination]:
    """Of all this process's handlers."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return frozenset(
        (logger.name, destination_of(handler))
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
    )
