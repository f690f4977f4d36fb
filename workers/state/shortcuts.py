"""Two readings through ctypes, which make the check before each call several times quicker. Neither is needed.

They are set up only once calls come in numbers, as importing ctypes costs more than a few checks do.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

_VERSION_AT = object.__basicsize__ + 8
"""In a dict, after the number of its entries."""
_LONGEST_PATH = 4096


def version_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes] | None:
    """Gives other bytes after any of `dicts` has been written to. The caller must keep them alive.

    Up to 3.13 CPython counts the writes to each dict (PEP 509), and only C can read that. None for other Pythons.
    """
    return _version_reader(dicts) if _has_versions() else None


@functools.cache
def folder_reader() -> Callable[[], object]:
    """`os.getcwd` lets go of the GIL. In a burst of calls that costs two thread switches for each."""
    if sys.platform == "win32":
        return os.getcwd
    try:
        import ctypes

        getcwd = ctypes.PyDLL(None).getcwd
    except (ImportError, OSError, AttributeError):
        return os.getcwd
    getcwd.restype = ctypes.c_char_p
    return functools.partial(getcwd, ctypes.create_string_buffer(_LONGEST_PATH), _LONGEST_PATH)


def _version_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], bytes]:
    import ctypes

    fields = [memoryview((ctypes.c_char * 8).from_address(id(one) + _VERSION_AT)) for one in dicts]
    return functools.partial(b"".join, fields)


@functools.cache
def _has_versions() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or sys.maxsize < 1 << 32:
        return False
    try:
        read = _version_reader([probe := {0: 0}])
    except ImportError:
        return False
    before, probe[0] = read(), 1
    return read() != before
