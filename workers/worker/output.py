"""What a runner's calls print, log and warn of."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from workers.observe import reports
from workers.snapshot import settings

# Standard output and error in a process that runs one call after another.

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Outputs:
    def __init__(self, *, anew: bool) -> None:
        self.spare = {name: os.dup(descriptor) for name, descriptor in _DESCRIPTORS.items()}
        """Copies of the descriptors, which no call closes or redirects."""
        self._streams = {name: self._open(name) if anew else getattr(sys, name) for name in _DESCRIPTORS}

    def flush(self) -> None:
        """Flush both streams after a call. One that it has closed, as `with sys.stdout:` does, is opened again."""
        try:
            if sys.stdout is self._streams["stdout"] and sys.stderr is self._streams["stderr"]:
                sys.stdout.flush()
                sys.stderr.flush()
                return
        except (OSError, ValueError):
            pass
        for name, own in self._streams.items():
            with contextlib.suppress(OSError, ValueError):
                own.flush()
            try:
                getattr(sys, name).flush()
            except (OSError, ValueError):
                os.dup2(self.spare[name], _DESCRIPTORS[name])
                self._streams[name] = self._open(name)
            except Exception:  # the call has put something of its own there
                pass

    @staticmethod
    def _open(name: str) -> TextIO:
        stream = open(_DESCRIPTORS[name], "w", 1, "utf-8", "backslashreplace", newline="\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        return stream


# A runner's log records and warnings, on their way to the driver's handlers.

_LONGEST_TEXT = 256 << 10
_formatter = logging.Formatter(logging.BASIC_FORMAT)
_show_warning = warnings.showwarning


def forward_records() -> None:
    # Not a handler on the root logger: that would miss loggers that do not propagate, and disable `basicConfig`.
    logging.Logger.callHandlers = _call_handlers  # type: ignore[assignment, method-assign]
    warnings.showwarning = _forward_warning


def _call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    """Send a log record to the driver.

    The worker's own handlers run too, unless the driver has the same: a module that adds one does so in both.
    """
    chain = list(_upwards(logger))
    in_driver = {where for name, where in settings.drivers_destinations if any(name == one.name for one in chain)}
    has_handlers = shown = False
    for owner in chain:
        for handler in owner.handlers:
            has_handlers, where = True, settings.destination_of(handler)
            # In the script, `basicConfig` would have done nothing here; and `logging.info` calls it unasked.
            overruled = where == settings.CONSOLE and owner is logging.root and _driver_has_root_handler()
            if record.levelno >= handler.level and where not in in_driver and not overruled:
                handler.handle(record)
                shown |= where == settings.CONSOLE
    try:
        text = _formatter.format(record)  # which also fills in `message` and `exc_text`
    except Exception:
        logging.Handler().handleError(record)
        return
    fields = {name: _plain(value) for name, value in vars(record).items() if name not in ("args", "exc_info", "msg")}
    reports.send(
        {
            "kind": "log",
            "fields": fields,
            "text": "" if shown else _plain(text) + "\n",
            "handled": has_handlers,
            "filtered": bool(logger.filters),
        }
    )


def _upwards(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _driver_has_root_handler() -> bool:
    return any(name == logging.root.name for name, _ in settings.drivers_destinations)


def _plain(value: Any, depth: int = 4) -> Any:
    """The value in a form that JSON and msgpack can hold. The driver runs no code of the user's to read a record."""
    if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 64):
        return value
    if depth and type(value) in (list, tuple) and len(value) <= 1000:
        return [_plain(member, depth - 1) for member in value]
    if depth and type(value) is dict and len(value) <= 1000:
        return {str(key): _plain(member, depth - 1) for key, member in value.items()}
    text = f"<{type(value).__name__}>"
    with contextlib.suppress(Exception):
        text = str(value)
    over = len(text) - _LONGEST_TEXT
    return text if over <= 0 else f"{text[:_LONGEST_TEXT]}[{over} more characters were dropped]"


def _forward_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    if file is not None:
        _show_warning(message, category, filename, lineno, file, line)
        return
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    text, module = _plain(message), frame.f_globals.get("__name__", "") if frame else ""
    action = settings.filter_action_for(text, category, module, lineno)
    place = {"once": "", "module": module}.get(action, f"{filename}:{lineno}")
    reports.send({
        "kind": "warning",
        "message": text,
        "categories": [settings.category_name(base) for base in category.__mro__],
        "filename": filename,
        "lineno": lineno,
        "once": None
        if action in ("always", "all")
        else f"{settings.filters_version} {place} {category.__name__} {text}",
        "text": warnings.formatwarning(text, category, filename, lineno, line),
    })  # fmt: skip
