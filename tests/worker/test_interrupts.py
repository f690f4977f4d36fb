"""Ctrl-C, a timeout or another signal can land anywhere. Wherever it does, it is raised, and the cluster goes on."""

import pytest

from tests.support import run_script

_AT_EVERY_BYTECODE = """
import faulthandler, itertools, signal, sys
from workers import *

def square(x):
    return x * x * len(sys.platform[:1])

class Late(TimeoutError):
    pass

def alarm(*_):
    raise Late

signal.signal(signal.SIGTERM, alarm)

def is_interrupted(work, at):
    count, place = 0, None
    sys._getframe().f_trace_opcodes = True

    def trace(frame, event, argument):
        nonlocal count, place
        frame.f_trace_opcodes = frame.f_code.co_name != "_slotnames"  # a bare `except` that no signal reaches
        if event == "opcode" and (count := count + 1) == at:
            sys.settrace(None)
            place = repr(frame)
            signal.getsignal(signal.NUMBER)(signal.NUMBER, sys._getframe())
        return trace

    try:
        sys.settrace(trace)
        work()
    except (KeyboardInterrupt, Late):
        return True
    finally:
        sys.settrace(None)
    assert count < at, f"the interrupt in {place} was swallowed"
    return False

def everywhere_in(work):
    work()
    for at in itertools.count(1):
        faulthandler.dump_traceback_later(20, exit=True)
        interrupted = is_interrupted(work, at)
        assert remote_call(square, 3, at).result(10) == at * at
        if not interrupted:
            return at

add_workers(2)
work = lambda: WORK
count = remote_call_fetch(everywhere_in, 2, work) if ON_A_WORKER else everywhere_in(work)
assert count > 100, count
assert pmap(square, range(50)) == [x * x for x in range(50)]
"""


@pytest.mark.slow
@pytest.mark.timeout(300)  # a map takes 30 s of CPU, on a machine that other tests share
@pytest.mark.parametrize(("on_a_worker", "number"), [(False, "SIGINT"), (True, "SIGINT"), (False, "SIGTERM")])
@pytest.mark.parametrize(
    "work",
    ["remote_call_fetch(square, 3, 2)", "remote_call(square, 3, 2).result()", "pmap(square, [1], pool=[3])"],
    ids=["fetch", "future", "map"],
)
def test_an_interrupt_at_every_bytecode(tmp_path, work, on_a_worker, number):
    script = _AT_EVERY_BYTECODE.replace("ON_A_WORKER", str(on_a_worker)).replace("lambda: WORK", f"lambda: {work}")
    run_script(tmp_path, script.replace("NUMBER", number), timeout=280)


def test_no_python_code_runs_when_a_snapshot_goes(tmp_path):
    """Python swallows what a signal handler raises in there."""
    source = """
        import os, sys
        from workers import *

        add_workers(1)
        callbacks = []
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == "remove" and callbacks.append(frame.f_code))
        for step in range(300):
            os.environ["STEP"] = str(step)
            assert remote_call_fetch(os.getenv, ANY, "STEP") == str(step)
        sys.setprofile(None)
        print(set(callbacks))
    """
    assert run_script(tmp_path, source).stdout == "set()\n"


def test_a_scripts_own_alarm_costs_no_worker(tmp_path):
    source = """
        import random, signal
        from workers import *

        def alarm(*_):
            raise TimeoutError

        ids = list(add_workers(2))
        random.seed(1)
        signal.signal(signal.SIGALRM, alarm)
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
                while True:
                    remote_call_fetch(abs, ANY, 1)
            except TimeoutError:
                pass
            assert [remote_call(abs, one, -1).result(20) for one in ids] == [1, 1]
        assert signal.getsignal(signal.SIGALRM) is alarm
    """
    assert run_script(tmp_path, source).stderr == ""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_an_interrupt_anywhere_leaves_the_journal_unlocked(tmp_path):
    """The errors are kept, as a notebook keeps them, so that nothing is closed by being collected."""
    source = """
        import itertools, signal, sys
        from workers import *

        def map_interrupted_at(at):
            count = itertools.count(1)

            def trace(frame, event, argument):
                frame.f_trace_opcodes = True
                if event == "opcode" and next(count) == at:
                    sys.settrace(None)
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
                return trace if frame.f_code.co_filename.endswith(("maps.py", "journal.py", "lock.py")) else None

            sys._getframe().f_trace_opcodes = True
            sys.settrace(trace)
            try:
                pmap(abs, [-1], journal="j")
            except KeyboardInterrupt as error:
                return error
            finally:
                sys.settrace(None)

        add_workers(1)
        pmap(abs, [-1], journal="j")
        errors = []
        while error := map_interrupted_at(len(errors) + 1):
            errors.append(error)
            assert pmap(abs, [-1], journal="j") == [1]
        assert len(errors) > 500, len(errors)
    """
    run_script(tmp_path, source, timeout=280)
