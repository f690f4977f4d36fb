import ctypes
import os
import subprocess
import sys

import pytest

from tests.api.support import until_exists
from tests.support import require, run_script, wait_until
from workers import ANY, Cluster, add_workers, remote_call, remote_call_fetch, remove_workers, worker_logs


def test_all_output_is_captured_and_echoed_with_the_id(pair, capsys):
    def noisy():
        print("python é")
        os.write(1, b"descriptor \xff\n")
        ctypes.CDLL(None).printf(b"from C\n")
        subprocess.run(["echo", "child"])
        print("warning", file=sys.stderr)
        print("no newline", end="")

    future = remote_call(noisy, 3)
    future.result()
    assert future.logs.replace("warning\n", "") == "python é\ndescriptor \ufffd\nfrom C\nchild\nno newline"
    shown = capsys.readouterr()
    assert "[worker 3] from C\n[worker 3] child\n" in shown.out and shown.err == "[worker 3] warning\n"
    remove_workers(3)
    assert worker_logs(3) == future.logs


def test_a_call_that_closes_its_output_does_not_silence_the_next(pair):
    def report(text):
        with sys.stdout as file:
            print(text, file=file)

    for text in ("first", "second"):
        future = remote_call(report, 2, text)
        future.result()
        assert future.logs == f"{text}\n"


def test_output_is_live(pair, tmp_path):
    future = remote_call(lambda: print("early") or until_exists(tmp_path / "go"), 2)
    wait_until(lambda: future.logs == "early\n")
    (tmp_path / "go").touch()
    future.result()


@pytest.mark.slow
def test_each_call_has_exactly_its_own_output():
    def say(n):
        if n % 3:
            print(n, end="", file=sys.stderr if n % 2 else sys.stdout)

    with Cluster(echo=False):
        add_workers(2)
        futures = [remote_call(say, ANY, n) for n in range(1500)]
        assert [future.result() or future.logs for future in futures] == [str(n) * bool(n % 3) for n in range(1500)]


def test_log_dir_gets_everything_and_memory_only_the_end(tmp_path, capsys):
    with Cluster(echo=False, log_dir=tmp_path / "new folder"):
        add_workers(1)
        future = remote_call(print, 2, "x" * (3 << 20) + "end")
        future.result()
        for text in (future.logs, worker_logs(2)):
            assert text.startswith(f"[{(2 << 20) + 4} earlier bytes were dropped]") and text.endswith("end\n")
    assert (tmp_path / "new folder" / "worker-2.log").read_text().endswith("\n" + "x" * (3 << 20) + "end\n")
    assert capsys.readouterr().out == ""


def test_a_thread_that_prints_for_ever_holds_up_no_call():
    def start_chatter():
        import threading

        threading.Thread(target=lambda: [os.write(1, b"x" * 4096) for _ in iter(int, 1)], daemon=True).start()

    with Cluster(echo=False):
        add_workers(1)
        remote_call_fetch(start_chatter, 2)
        assert [remote_call_fetch(abs, 2, -n) for n in range(20)] == list(range(20))


@pytest.mark.slow
def test_much_output_to_a_stuck_terminal_stalls_nothing_and_is_not_lost(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, resource, sys, threading
        from workers import *

        class Stuck:
            freed, count = threading.Event(), 0
            def write(self, text): self.freed.wait(); Stuck.count += text.count("x")
            def flush(self): pass

        sys.stdout = Stuck()
        add_workers(2)
        flood = remote_call(lambda: sum(os.write(1, b"x" * (1 << 20)) for _ in range(400)), 2)
        while not flood.done():
            assert remote_call(abs, 3, -1).result(timeout=20) == 1
        assert flood.result() == 400 << 20
        Stuck.freed.set()
        while Stuck.count < 400 << 20:
            remote_call_fetch(print, 2, "more")
        assert Stuck.count == 400 << 20
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10, file=sys.stderr)
        """,
    )
    assert int(done.stderr) < 150, "MiB in the driver"


@pytest.mark.slow
@pytest.mark.parametrize("room_returns", [True, False])
def test_what_a_full_disk_loses_is_marked_with_its_size(tmp_path, room_returns):
    in_own_mounts = ["unshare", "--map-root-user", "--mount"]
    require(sys.platform == "linux" and not subprocess.call([*in_own_mounts, "true"]), "a small disk needs `unshare`")
    done = run_script(
        tmp_path,
        f"""
        import os, pathlib, re, subprocess, sys, time
        from workers import *
        os.mkdir("disk")
        subprocess.run("mount -t tmpfs -o size=64k none disk".split(), check=True)
        log, filler = pathlib.Path("disk/worker-2.log"), pathlib.Path("disk/filler")

        class Terminal(list):
            write, flush = list.append, int

        with Cluster(echo=False, log_dir="disk"):
            sys.stderr = told = Terminal()
            filler.write_bytes(bytes(56 << 10))
            add_workers(1)
            remote_call_fetch(os.write, 2, 1, b"#" * 20_000)
            while not told:
                time.sleep(0.01)
            if {room_returns}:
                filler.unlink()
                remote_call_fetch(os.write, 2, 1, b"after")
            else:
                for size in [1000] * 9 + [1] * 1000:  # to the last byte
                    remote_call_fetch(os.write, 2, 1, b"#" * size)
        sys.stderr, text = sys.__stderr__, log.read_text()
        dropped = re.findall(r"\\[(\\d+) bytes were dropped here: No space left on device]", text)
        print(text.count("#") + sum(map(int, dropped)), text.endswith("after"), "".join(told).count("cannot write"))
        """,
        prefix=in_own_mounts,
    )
    assert done.stdout.split() == ["20000" if room_returns else "30000", str(room_returns), "1"]
