"""pdb on a worker, at the driver's terminal."""

import contextlib
import signal
import sys
import textwrap

import pexpect
import pytest

from tests.support import run_script, write_script

PROMPT = r"\(Pdb on worker (\d)\) "
APART = "import tests.support.separate as s; Cluster._make_driver = s.SeparateDriver"


@contextlib.contextmanager
def at_a_terminal(folder, source, *options):
    script = write_script(folder, "from workers import *\n" + textwrap.dedent(source))
    with pexpect.spawn(sys.executable, [*options, str(script)], cwd=folder, encoding="utf-8", timeout=40) as terminal:
        yield terminal
        terminal.expect(pexpect.EOF)


def command(terminal, line):
    """What pdb says to it."""
    terminal.sendline(line)
    terminal.expect(PROMPT)
    return terminal.before


@pytest.mark.slow
@pytest.mark.parametrize("coordinator", ["", APART], ids=["here", "apart"])
def test_breakpoints_take_turns_and_pause_the_timeout(tmp_path, coordinator):
    source = f"""
        {coordinator}
        def double(x):
            breakpoint()
            y = 2 * x
            return y
        add_workers(2)
        print("results", pmap(double, [10, 20], timeout=1.5, batch_size=1))
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect(r"double item (\d) on worker \d reached a breakpoint")
        item = int(terminal.match[1])
        terminal.expect(PROMPT)
        assert terminal.expect([pexpect.TIMEOUT, "Pdb|breakpoint|Timeout"], timeout=2) == 0
        assert str(1000 + 10 * item) in command(terminal, "p x + 990")
        assert "running.py" not in command(terminal, "where")
        assert "return y" in command(terminal, "list")
        command(terminal, "!x = 4")
        assert f"item {1 - item}" in command(terminal, "continue")
        while terminal.sendline("next") and terminal.expect([PROMPT, "results"]) == 0:
            assert "running.py" not in terminal.before
        terminal.expect_exact(str([[8, 40], [20, 8]][item]))


@pytest.mark.slow
def test_the_timeout_goes_on_after_the_debugger(tmp_path):
    source = """
        import time
        add_workers(1)
        try:
            remote_call_fetch(lambda: (breakpoint(), time.sleep(100)), 2, timeout=1)
        except CallTimeout:
            print("timed out")
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect(PROMPT)
        terminal.sendline("c")
        terminal.expect("timed out")


@pytest.mark.parametrize("work", ["remote_call_fetch(divide, ANY, 7)", "pmap(divide, [7] * 4)"])
def test_a_post_mortem_has_the_live_locals_and_the_error_still_arrives(tmp_path, work):
    source = f"""
        import threading
        def divide(x):
            lock = threading.Lock()
            return x / 0
        with Cluster(debug=True):
            add_workers(2)
            try:
                {work}
            except ZeroDivisionError:
                print("raised here")
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect("raised ZeroDivisionError")
        terminal.expect(PROMPT)
        assert "(7, False)" in command(terminal, "p x, lock.locked()")
        terminal.sendline("q")
        terminal.expect("raised here")


@pytest.mark.parametrize(("keys", "error"), [("q\n", "BdbQuit"), ("\x04", "BdbQuit"), ("\x03", "KeyboardInterrupt")])
def test_leaving_the_debugger_ends_the_map_and_gives_the_terminal_back(tmp_path, keys, error):
    source = """
        def stop(x):
            breakpoint()
            return x
        add_workers(2)
        try:
            pmap(stop, range(6))
        except BaseException as error:
            # In one piece, as the debugger may still end its line.
            print("ended with %s %s" % (type(error).__name__, pmap(abs, [-1, -2])))
        print("read", input("well? "), [worker_info(id).restarts for id in worker_ids()])
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect(PROMPT)
        terminal.send(keys)
        terminal.expect_exact(f"ended with {error} [1, 2]")
        terminal.expect_exact("well? ")
        terminal.sendline("mine")
        terminal.expect_exact("read mine [0, 0]")


@pytest.mark.slow
def test_a_runner_that_dies_in_the_debugger_passes_its_turn_on(tmp_path):
    source = """
        def stop():
            breakpoint()
            return "fine"
        add_workers(2)
        futures = [remote_call(stop, id) for id in (2, 3)]
        print(sorted(type(future.exception()).__name__ for future in futures))
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect(PROMPT)
        command(terminal, "import os; os._exit(3)")
        terminal.sendline("c")
        terminal.expect_exact("['NoneType', 'WorkerLost']")


@pytest.mark.slow
def test_the_post_mortem_of_a_rank_outlasts_the_stop_of_the_others(tmp_path):
    source = """
        import os, time
        def program():
            x = int(os.environ["RANK"])
            return time.sleep(600) if x else 1 / x
        with Cluster(debug=True):
            gang = remote_gang(program, add_workers(2))
            print(type(gang.exception()).__name__, "with restarts", worker_info(2).restarts)
        """
    with at_a_terminal(tmp_path, source) as terminal:
        terminal.expect(PROMPT)
        assert "1000" in command(terminal, "p __import__('time').sleep(7) or x + 1000")  # past the kill of a rank
        terminal.sendline("c")
        terminal.expect_exact("ZeroDivisionError with restarts 0")


@pytest.mark.slow
def test_a_call_goes_on_when_the_script_at_its_prompt_dies(desk):
    source = """
        cluster = attach("scan")
        add_workers(1)
        saved = RemoteChannel()
        cluster.saved["call"] = future = remote_call(lambda: saved.take() or breakpoint() or "went on", 2)
        saved.put(None)
        future.result()
        """
    script = write_script(desk.folder, "from workers import *\n" + textwrap.dedent(source))
    with pexpect.spawn(sys.executable, [str(script)], env=desk.environment, encoding="utf-8", timeout=40) as terminal:
        terminal.expect(PROMPT)
        terminal.kill(signal.SIGKILL)
    assert desk.run('print(attach("scan").saved["call"].result(30))').stdout == "went on\n"


def test_at_pythons_own_prompt_the_debugger_waits_until_the_result_is_wanted(tmp_path):
    source = """
        def stop():
            breakpoint()
            return 42
        add_workers(1)
        """
    with at_a_terminal(tmp_path, source, "-i") as terminal:
        terminal.expect(">>> ")
        terminal.sendline("future = remote_call(stop, 2)")
        terminal.expect("opens when you wait")
        terminal.sendline("print(future.result() + 1); exit()")
        terminal.expect(PROMPT)
        terminal.sendline("c")
        terminal.expect("43")


def test_without_a_terminal_neither_waits(tmp_path):
    source = """
        from workers import *
        def invert(x):
            breakpoint()
            return 1 / x
        with Cluster(debug=True):
            add_workers(2)
            print(pmap(invert, [1, 0, 2], on_error=lambda error: type(error).__name__))
        """
    done = run_script(tmp_path, source, input="")
    assert done.stdout == "[1.0, 'ZeroDivisionError', 0.5]\n"
    assert done.stderr.count("there is no terminal") == 1
