"""What this library needs of CPython beyond its public API. tests/test_cpython.py checks each on the Python at hand.

`workers.client.future` has one more, which is too bound up with it to stand here.
"""

import _imp
import _signal  # type: ignore[import-not-found]
import abc
import atexit
import contextlib
import copy
import functools
import itertools
import logging
import operator
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

get_signal_handler: Callable[[int], Any] = _signal.getsignal
set_signal_handler: Callable[[int, Any], Any] = _signal.signal
"""`getsignal` and `signal` without their wrappers, which spend microseconds on enums. These run around every call."""

_ALONE = [object()]
_WORTH_CTYPES = 400
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9
_MOST_SHARED_KEYS = 64
_HOLD_MEMBERS_INLINE = frozenset({FunctionType, CellType, property, classmethod, staticmethod})

remove_if_dead: Callable[[dict[Any, Any], Any], None] = vars(weakref)["_remove_dead_weakref"]
"""Removes a key from a dict of weak references if its value is dead. It is one step, so no thread comes between."""

PythonUnpickler: Any = vars(pickle)["_Unpickler"]
"""The unpickler that is written in Python.

Unlike the one in C, it has a `stack`, a `metastack` of what lies under each mark, and a `dispatch` by opcode.
"""


def is_held_by_this_thread(lock: Any) -> bool:
    """Whether this thread holds the RLock. After an interrupt nothing else tells whether `acquire` had returned."""
    return bool(lock._is_owned())


def may_wake_by_itself(loop: Any) -> bool:
    """Whether an event loop has a timer, or a socket besides its own. True for a loop that does not tell."""
    if not (hasattr(loop, "_scheduled") and hasattr(loop, "_selector")):
        return True
    return not all(timer.cancelled() for timer in loop._scheduled) or len(loop._selector.get_map()) > 1


def is_only_in(holder: list[Any], index: int) -> bool:
    """Whether nothing but the list refers to this member of it. A buffer that it exports is a reference too."""
    return sys.getrefcount(holder[index]) == sys.getrefcount(_ALONE[0])


def has_pickled(pickler: pickle.Pickler, objects: list[Any]) -> list[bool]:
    """Whether the pickler has pickled each object.

    Its memo is cleared, which shows in the objects' reference counts: a copy of the memo may cost more than the dump.
    No bytecode runs between the two counts, so no other thread does.
    """
    steps = map(sys.getrefcount, objects), map(operator.call, [pickler.clear_memo]), map(sys.getrefcount, objects)
    counts = list(itertools.chain(*steps))
    return list(map(operator.ne, counts[: len(objects)], counts[len(objects) + 1 :]))


def running_threads() -> set[int]:
    """The ids of all threads that are in Python code, also those that `threading` does not know."""
    return set(sys._current_frames())


def frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def interrupt_thread(thread: threading.Thread) -> None:
    """Raise KeyboardInterrupt in the thread, once it runs Python code."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt))


def forget_exit_handlers() -> None:
    """Drop a forked process's exit handlers. Two that the standard library registers only once are kept working."""
    atexit._clear()
    atexit.register(logging.shutdown)
    vars(weakref.finalize)["_registry"].clear()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Run the exit handlers before an `os._exit`. It waits for no thread, not even those of a thread pool."""
    getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {}).clear()
    # These come first. They end the process pools, whose children `multiprocessing` would wait for.
    for handler in reversed(vars(threading)["_threading_atexits"]):
        with contextlib.suppress(Exception):
            handler()
    atexit._run_exitfuncs()


def fork_by_default() -> None:
    """Make `multiprocessing` on Linux fork, as it did up to 3.13. `set_start_method` would work only once."""
    if sys.version_info >= (3, 14) and sys.platform == "linux":
        from multiprocessing import context, get_context

        vars(context)["_default_context"]._default_context = get_context("fork")


def registered_with(abstract: type) -> list[type]:
    """The classes that the abstract class's `register` has been given."""
    return [cls for reference in vars(abc)["_get_dump"](abstract)[0] if (cls := reference()) is not None]


def environment_table() -> dict[Any, Any]:
    """The dict behind `os.environ`. Comparing it with a copy is a hundred times quicker than reading `os.environ`."""
    return vars(os.environ)["_data"]  # type: ignore[no-any-return]


def log_level_table() -> dict[int, bool]:
    """A dict that is emptied whenever the level of any logger changes."""
    (table := vars(logging.root)["_cache"])[-1] = False
    return table  # type: ignore[no-any-return]


@contextlib.contextmanager
def imports_allowed() -> Iterator[None]:
    """Release the global import lock for the block.

    Finders run under it, and one that waits for another thread must let that thread import.
    """
    try:
        _imp.release_lock()
    except RuntimeError:  # not called for an import
        yield
        return
    try:
        yield
    finally:
        _imp.acquire_lock()


def addresses_in(members: list[Any]) -> object:
    """A value that is equal for two lists of the very same objects. The caller must keep those alive."""
    if len(members) < _WORTH_CTYPES:
        return list(map(id, members))
    return _read_addresses()(members)


@functools.cache
def _read_addresses() -> Callable[[list[Any]], object]:
    """A function that reads a list's own array of pointers, which is many times quicker than `id` on each member."""
    with contextlib.suppress(ImportError):
        import ctypes

        size, pointer_at = ctypes.sizeof(ctypes.c_void_p), ctypes.c_void_p.from_address
        at, characters = list.__basicsize__ - 2 * size, ctypes.c_char

        def read(members: list[Any]) -> object:
            return (characters * (size * len(members))).from_address(pointer_at(id(members) + at).value or 0).raw

        return read
    return lambda members: list(map(id, members))


def shows_changes_in_itself(holder: object) -> bool:
    """Whether the object cannot be given another member without a change in the bytes of `memory_of`.

    A dict has a version up to Python 3.13. There it is not kept for an object's attributes, which are never many.
    """
    if type(holder) is dict:
        return sys.version_info < (3, 13) or (sys.version_info < (3, 14) and len(holder) > _MOST_SHARED_KEYS)
    kind = type(holder)
    has_only_slots = kind.__flags__ & HEAP_TYPE and not kind.__dictoffset__ and kind.__base__ is object
    return kind in _HOLD_MEMBERS_INLINE or bool(has_only_slots and "__slots__" in vars(kind))


def memory_of(holders: list[Any]) -> list[Any]:
    """Live views of each object's own fields, or none at all. The caller must keep the objects alive."""
    try:
        import ctypes
    except ImportError:
        return []
    header = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # up to the type, which is the last of it
    layouts = {kind: ctypes.c_char * (kind.__basicsize__ - header) for kind in set(map(type, holders))}
    return [layouts[type(one)].from_address(id(one) + header) for one in holders]


def watch_seeding_of_random() -> None:
    """Prepare for `is_random_seeded`.

    `random.seed` sets `gauss_next` on the global generator, so until then that attribute is left to the class.
    """
    generator = vars(random)["_inst"]
    if vars(generator).get("gauss_next", 0) is None:
        type(generator).gauss_next = None
        del generator.gauss_next


def is_random_seeded() -> bool:
    return "gauss_next" in vars(vars(random)["_inst"]) and "gauss_next" in vars(random.Random)


def set_deep_copier(kind: type, copier: Callable[[Any, dict[int, Any]], Any]) -> None:
    vars(copy)["_deepcopy_dispatch"][kind] = copier


def deep_copy_by_reducing(value: Any, memo: dict[int, Any]) -> Any:
    """Copy a value as `deepcopy` does when its type has no copier."""
    return vars(copy)["_reconstruct"](value, memo, *value.__reduce_ex__(4))
