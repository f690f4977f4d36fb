"""Commands on this machine, and the janitor."""

import psutil
import pytest

from managers.shell import OUTPUT_LIMIT, open_shell
from tests.support import alive, run_script, wait_until


def test_a_command_that_takes_too_long_is_ended_with_its_children():
    done = open_shell().run(["sh", "-c", "sleep 60 & echo $!; wait"], timeout=1)
    assert done.code is None
    wait_until(lambda: not alive(int(done.stdout)))


@pytest.mark.slow
def test_a_command_that_ended_in_time_keeps_its_answer_though_a_child_holds_its_output():
    done = open_shell().run(["sh", "-c", "sleep 300 & echo $!; exit 4"], timeout=2)
    assert done.code == 4
    wait_until(lambda: not alive(int(done.stdout)))


def test_a_missing_program_and_a_removed_variable():
    assert open_shell().run(["no-such-program"]).code == 127
    assert open_shell().run(["sh", "-c", 'echo "$A${HOME-gone}"'], env={"A": "a", "HOME": None}).stdout == "agone\n"


def test_input_and_output_larger_than_a_pipe():
    process = open_shell().start(["cat"], stdin="x" * 2 * OUTPUT_LIMIT + "end")
    wait_until(lambda: process.poll() == 0)
    assert len(process.output()) == OUTPUT_LIMIT
    assert process.output().endswith("end")


def test_stop_uses_force_when_it_must():
    process = open_shell().start(["sh", "-c", "trap '' TERM; sleep 60 & echo $!; wait"])
    child = int(wait_until(process.output))
    process.stop(grace=0.1)
    assert process.poll() == -9
    wait_until(lambda: not alive(child))


def test_only_guards_still_in_place_run_even_if_the_janitor_was_replaced(tmp_path):
    source = """
        import os, psutil
        from managers.shell import open_shell
        guard = lambda name: open_shell().guard(["touch", os.path.abspath(name)])
        guard("first")
        (janitor,) = psutil.Process().children()
        janitor.kill()
        while janitor.status() != psutil.STATUS_ZOMBIE:
            pass
        guard("called off")()
        guard("second")
        print(psutil.Process().children()[0].pid)
    """
    janitor = psutil.Process(int(run_script(tmp_path, source).stdout))
    wait_until(lambda: (tmp_path / "first").exists() and (tmp_path / "second").exists())
    (tmp_path / "first").unlink()
    wait_until((tmp_path / "first").exists, what="the command to be repeated")
    janitor.kill()
    assert not (tmp_path / "called off").exists()
