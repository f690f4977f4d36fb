"""Ctrl-C or a timeout can land anywhere. Wherever it does, it is raised, and the cluster goes on."""

import pytest

from tests.support import run_script

_AT_EVERY_BYTECODE = """
import faulthandler, itertools, signal, sys
from workers import *

def square(x):
    return x * x * len(sys.platform[:1])

def is_interrupted(work, at):
    count, place = 0, None
    sys._getframe().f_trace_opcodes = True

    def trace(frame, event, argument):
        nonlocal count, place
        frame.f_trace_opcodes = frame.f_code.co_name != "_slotnames"  # a bare `except` that no signal reaches
        if event == "opcode" and (count := count + 1) == at:
            sys.settrace(None)
            place = repr(frame)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    try:
        sys.settrace(trace)
        work()
    except KeyboardInterrupt:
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


@pytest.mark.heavy
@pytest.mark.timeout(300)  # a map takes 30 s of CPU, on a machine that other tests share
@pytest.mark.parametrize("on_a_worker", [False, True], ids=["driver", "worker"])
@pytest.mark.parametrize(
    "work",
    ["remote_call_fetch(square, 3, 2)", "remote_call(square, 3, 2).result()", "pmap(square, [1], pool=[3])"],
    ids=["fetch", "future", "map"],
)
def test_an_interrupt_at_every_bytecode(tmp_path, work, on_a_worker):
    script = _AT_EVERY_BYTECODE.replace("ON_A_WORKER", str(on_a_worker)).replace("lambda: WORK", f"lambda: {work}")
    run_script(tmp_path, script, timeout=280)
