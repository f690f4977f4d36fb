"""In a real ipykernel, driven as a notebook's front end would."""

import ast
import os
import textwrap

import psutil
import pytest
from jupyter_client import KernelManager

from tests.support import alive, wait_until

pytestmark = pytest.mark.linux  # the stand-in for macOS cannot run ipykernel
START = "import time\nfrom workers import *\ngroup, gate = add_workers(2), RemoteChannel()"


class Notebook:
    def __init__(self, folder):
        self.kernel = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
        self.kernel.start_kernel(cwd=folder, env=_environment(folder))
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self._messages = []

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False)

    def run(self, code):
        cell = self.start(code)
        self.finish(cell)
        assert not self.outputs(cell, "error"), "\n".join(self.outputs(cell, "error")[0]["traceback"])
        return cell

    def value(self, code):
        return ast.literal_eval(self.outputs(self.run(code), "execute_result")[0]["data"]["text/plain"])

    def finish(self, cell):
        self.read_until(lambda: {"execution_state": "idle"} in self.outputs(cell, "status"))

    def read_until(self, condition):
        while not condition():
            self._messages.append(self.client.get_iopub_msg(timeout=40))

    def outputs(self, cell, kind):
        own = (message for message in self._messages if message["parent_header"].get("msg_id") == cell)
        return [message["content"] for message in own if message["msg_type"] == kind]

    def updates(self, display):
        contents = (message["content"] for message in self._messages if message["msg_type"] == "update_display_data")
        return [content["data"] for content in contents if content["transient"] == display["transient"]]

    def printed(self, cell):
        return "".join(output["text"] for output in self.outputs(cell, "stream"))

    def close(self):
        self.client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


def _environment(folder):
    # Under pytest, ipykernel would not capture descriptors 1 and 2 as it does for users.
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"} | {
        "IPYTHONDIR": str(folder)
    }


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("notebook"))
    try:
        notebook.run(START)
        yield notebook
    finally:
        notebook.close()


@pytest.mark.slow
def test_output_shows_live_under_the_cell_that_made_the_call(notebook):
    first = notebook.run("future = remote_call(lambda: (print('early'), gate.take(), print('late')), 2)")
    notebook.read_until(lambda: "early" in notebook.printed(first))
    second = notebook.run(
        "gate.put(None); future.result(); pmap(print, ['mapped'], pool=[3]); everywhere(print, 'all')"
    )
    assert notebook.printed(first) == "[worker 2] early\n[worker 2] late\n"
    assert sorted(notebook.printed(second).splitlines()) == ["[worker 2] all", "[worker 3] all", "[worker 3] mapped"]


def test_a_progress_bar_redraws_one_line_without_warnings(notebook):
    shown = notebook.printed(notebook.run("pmap(time.sleep, [0.02] * 20, progress='napping');"))
    assert "napping: 100%" in shown
    assert "20/20" in shown
    assert shown.count("\n") == 1, shown


@pytest.mark.slow
def test_a_groups_table_updates_itself(notebook):
    shown = notebook.outputs(notebook.run("group"), "display_data")[0]
    assert "[2, 3]" in shown["data"]["text/plain"]
    assert shown["data"]["text/html"].count("<td>idle</td>") == 2
    notebook.run("def wait_at_the_gate():\n    gate.take()\nwaiting = remote_call(wait_at_the_gate, 2)")
    notebook.read_until(lambda: "<td>wait_at_the_gate</td>" in str(notebook.updates(shown)))
    notebook.run("gate.put(None); waiting.result()")


@pytest.mark.slow
def test_the_table_of_a_closed_group_says_so_and_is_left_alone(notebook):
    shown = notebook.outputs(notebook.run("extra = add_workers(1); extra"), "display_data")[0]
    notebook.run("extra.close()")
    notebook.read_until(lambda: ", closed" in str(notebook.updates(shown)))
    assert ", closed" in str(notebook.outputs(notebook.run("extra"), "display_data"))


def test_a_breakpoint_prompts_in_the_notebook_and_an_interrupt_withdraws_the_prompt(notebook):
    notebook.run("def stop(x):\n    breakpoint()\n    return x + 1")
    cell = notebook.start("remote_call_fetch(stop, 2, 1)")
    notebook.client.get_stdin_msg(timeout=40)
    notebook.kernel.interrupt_kernel()
    notebook.finish(cell)
    cell = notebook.start("remote_call_fetch(stop, 2, 41)")
    for line in ("p x * 1000", "list", "continue"):
        assert notebook.client.get_stdin_msg(timeout=40)["content"]["prompt"] == "(Pdb on worker 2) "
        notebook.client.input(line)
    notebook.finish(cell)
    assert "41000" in notebook.printed(cell) and "return x + 1" in notebook.printed(cell)
    assert notebook.outputs(cell, "execute_result")[0]["data"]["text/plain"] == "42"


def test_a_breakpoint_is_passed_in_a_notebook_that_runs_unattended(notebook):
    cell = notebook.client.execute("remote_call_fetch(lambda: (breakpoint(), 42)[1], 2)", allow_stdin=False)
    notebook.finish(cell)
    assert notebook.outputs(cell, "execute_result")[0]["data"]["text/plain"] == "42"


def test_a_pool_shows_as_a_table(notebook):
    shown = notebook.outputs(notebook.run("WorkerPool([2, 3])"), "execute_result")[0]["data"]
    assert "[2, 3]" in shown["text/plain"]
    assert shown["text/html"].count("<td>ready</td>") == 2


def test_redefinitions_take_effect(notebook):
    notebook.run("def outer(x):\n    return inner(x) + Box().size + OFFSET")
    for n in (1, 2):
        notebook.run(f"def inner(x):\n    return x * {n}\nclass Box:\n    size = {10 * n}\nOFFSET = {100 * n}")
        assert notebook.value("pmap(outer, [1]), await remote_call(outer, 2, 1), remote_call_fetch(inner, 2, 1)") == (
            [111 * n],
            111 * n,
            n,
        )
        assert notebook.value("isinstance(remote_call_fetch(Box, 2), Box)")


def test_an_error_shows_the_cells_own_line(notebook):
    notebook.run("def divide(x):\n    return x / 0  # the culprit")
    notebook.finish(cell := notebook.start("remote_call_fetch(divide, 2, 1)"))
    (error,) = notebook.outputs(cell, "error")
    assert error["ename"] == "ZeroDivisionError"
    assert "the culprit" in "".join(error["traceback"])


@pytest.mark.parametrize("call", ["pmap(nap, range(9))", "remote_call_fetch(nap, 2, 0)", "everywhere(nap, 0)"])
def test_an_interrupt_stops_the_work_and_keeps_the_workers(notebook, call):
    ask = "[remote_call_fetch(__import__('os').getpid, id) for id in (2, 3)]"
    pids = notebook.value(ask)
    cell = notebook.start(f"def nap(_):\n    print('napping')\n    time.sleep(600)\n{call}")
    notebook.read_until(lambda: "napping" in notebook.printed(cell))
    notebook.kernel.interrupt_kernel()
    notebook.finish(cell)
    assert notebook.outputs(cell, "error")[0]["ename"] == "KeyboardInterrupt"
    assert notebook.value(ask) == pids


@pytest.mark.parametrize("now", [False, True], ids=["politely", "by force"])
def test_a_restart_leaves_nothing_running(notebook, slurm, now):
    notebook.run(f"""
        import os
        from managers import SlurmManager
        os.environ["SLURM_CONF"] = {str(slurm.conf)!r}
        add_workers(SlurmManager(1))
        add_workers(SlurmManager(1, options=["--begin=now+1hour"]), min_workers=0)
        busy = [Executor().submit(time.sleep, 600) for _ in range(3)]
    """)
    children = psutil.Process(notebook.value("os.getpid()")).children(recursive=True)
    pids = [*notebook.value("[worker_info(id).pid for id in worker_ids()]"), *(child.pid for child in children)]
    notebook.kernel.restart_kernel(now=now)
    wait_until(lambda: not any(map(alive, pids)), what="the old kernel's processes to end")
    slurm.wait_until_empty()
    notebook.client.wait_for_ready(60)
    notebook.run(START)
