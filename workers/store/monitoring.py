"""Which of the user's functions run, from Python 3.12 on. One that runs often still costs one callback an item."""

import functools
import sys
import types
from typing import Any

from workers.store.reading import is_users

_monitoring: Any = getattr(sys, "monitoring", None)
_FINDER, _WATCHER = 3, 4
"""The two ids that Python assigns to no kind of tool. The first hears of each function once in the process's life, and
the second of the user's again for each item. `restart_events` would do that too, but for every library and tool."""
_ran: dict[int, tuple[types.CodeType, object]] = {}
"""Each with its module's name."""


@functools.cache
def start() -> bool:
    """False if this Python cannot tell, or other tools have the ids."""
    if _monitoring is None or _monitoring.get_tool(_FINDER) or _monitoring.get_tool(_WATCHER):
        return False
    for tool, callback in ((_FINDER, _found), (_WATCHER, _started)):
        _monitoring.use_tool_id(tool, "hpc-workers")
        _monitoring.register_callback(tool, _monitoring.events.PY_START, callback)
    _monitoring.set_events(_FINDER, _monitoring.events.PY_START)
    return True


def take() -> list[str]:
    """The labels of the functions that have run since this was last called."""
    found = []
    while _ran:
        code, module = _ran.popitem()[1]
        found.append(f"{module}:{code.co_qualname}()")
        _monitoring.set_local_events(_WATCHER, code, 0)
        _monitoring.set_local_events(_WATCHER, code, _monitoring.events.PY_START)
    return found


def _found(code: types.CodeType, _: int) -> object:
    # Code with no name of its own counts with the function or the value that holds it.
    if "<" not in code.co_qualname and is_users(module := sys._getframe(1).f_globals.get("__name__"), code.co_filename):
        _ran[id(code)] = code, module
    return _monitoring.DISABLE


def _started(code: types.CodeType, _: int) -> object:
    _ran[id(code)] = code, sys._getframe(1).f_globals.get("__name__")
    return _monitoring.DISABLE
