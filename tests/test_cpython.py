"""Each use of CPython's insides, checked on the Python at hand."""

import abc
import asyncio
import functools
import gc
import io
import logging
import os
import pickle
import signal
import sys
import threading
import types
import weakref

from tests.support import run_script
from workers import cpython


def test_signal_handlers_are_those_of_the_signal_module():
    before = cpython.set_signal_handler(signal.SIGINT, print)
    assert signal.signal(signal.SIGINT, before) is print and cpython.get_signal_handler(signal.SIGINT) is before


def test_an_abstract_class_tells_what_is_registered():
    kind = abc.ABCMeta("Kind", (), {})
    kind.register(int)
    assert cpython.registered_with(kind) == [int]


def test_a_lock_knows_its_thread():
    with (lock := threading.RLock()):
        assert cpython.is_held_by_this_thread(lock)
    assert not cpython.is_held_by_this_thread(lock)


def test_a_loop_tells_whether_it_has_timers():
    async def check():
        loop = asyncio.get_running_loop()
        timer = loop.call_later(60, print)
        had = cpython.may_wake_by_itself(loop)
        timer.cancel()
        return had, cpython.may_wake_by_itself(loop)

    assert asyncio.run(check()) == (True, False)


def test_the_tables_change_with_their_settings(monkeypatch):
    environment, levels = dict(cpython.environment_table()), cpython.log_level_table()
    monkeypatch.setenv("A_NEW_VARIABLE", "1")
    assert levels and len(cpython.environment_table()) == len(environment) + 1 == len(os.environ)
    logging.getLogger(__name__).setLevel(logging.INFO)
    assert not levels


def test_another_thread_may_import_while_a_finder_waits(monkeypatch):
    class Finder:
        def find_spec(self, name, path, target=None):
            if name == "colorsys":
                with cpython.imports_allowed():
                    other.start()
                    other.join(20)
                    finished.append(not other.is_alive())

    finished, other = [], threading.Thread(target=__import__, args=["graphlib"])
    for name in ("colorsys", "graphlib"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    __import__("colorsys")
    assert finished == [True]


def test_exit_handlers_are_forgotten_and_run(tmp_path):
    script = """
        import atexit, os, weakref
        from workers import cpython

        atexit.register(print, "inherited"), weakref.finalize(os, print, "inherited")
        cpython.forget_exit_handlers()
        atexit.register(print, "handler", flush=True), weakref.finalize(os, print, "finalizer")
        cpython.run_exit_handlers()
        os._exit(0)
    """
    assert run_script(tmp_path, script).stdout.split() == ["finalizer", "handler"]


def test_an_exported_buffer_counts_as_a_reference():
    holder = [bytearray(8)]
    view = memoryview(holder[0])[2:]
    assert not cpython.is_only_in(holder, 0)
    del view
    assert cpython.is_only_in(holder, 0)


def test_what_a_pickler_has_met_is_told():
    inside, outside = [], []
    (pickler := pickle.Pickler(io.BytesIO())).dump({"a": (inside,)})
    assert cpython.has_pickled(pickler, [outside, inside]) == [False, True]


def test_only_a_dead_reference_is_removed():
    table = {"live": weakref.ref(cpython), "dead": weakref.ref(set())}
    for key in ("live", "dead", "absent"):
        cpython.remove_if_dead(table, key)
    assert list(table) == ["live"]


def test_addresses_tell_equal_objects_apart():
    first, second = [], []
    assert cpython.addresses_in([first, 1]) == cpython.addresses_in([first, 1]) != cpython.addresses_in([second, 1])


def test_every_change_shows_in_the_memory_that_is_compared():
    class Record:
        def set(self, value):
            self.field = value

    class Slotted:
        __slots__ = ("field",)

    def holder(default=1):
        return record

    record, module, cell = Record(), types.ModuleType("lab"), holder.__closure__[0]
    table, own = dict.fromkeys(range(1000)), Record()
    exec("def set(value):\n    global field\n    field = value", vars(module))
    changes = [
        (vars(own), own.set),
        (vars(module), module.set),
        (vars(module), functools.partial(setattr, module, "field")),
        (gc.get_referents(vars(Record))[0], functools.partial(setattr, Record, "size")),
        (table, functools.partial(table.__setitem__, 500)),
        (slotted := Slotted(), functools.partial(setattr, slotted, "field")),
        (cell, functools.partial(setattr, cell, "cell_contents")),
        (holder, functools.partial(setattr, holder, "__defaults__")),
        (holder, functools.partial(setattr, holder, "__doc__")),
    ]
    values = [(n,) for n in range(200)]  # enough for the interpreter to specialise the code that assigns
    for changed, change in [pair for pair in changes if cpython.shows_changes_in_itself(pair[0])]:
        (view,), seen = cpython.memory_of([changed]), set()
        for value in values:
            change(value)
            seen.add(bytes(view))
        assert len(seen) == len(values), changed


def test_seeding_and_copying_of_generators_are_seen(tmp_path):
    script = """
        import copy, random
        from workers import cpython

        random.random()
        assert not cpython.is_random_seeded()
        random.seed(1)
        assert cpython.is_random_seeded()
        cpython.set_deep_copier(random.Random, lambda one, memo: [cpython.deep_copy_by_reducing(one, memo)])
        print(copy.deepcopy(random.Random(2))[0].random() == random.Random(2).random())
    """
    assert run_script(tmp_path, script).stdout == "True\n"
