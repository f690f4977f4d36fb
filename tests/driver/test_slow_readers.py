"""Output waits for its reader, however slow, and neither a timeout nor Ctrl-C waits for the output."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import alive, require, wait_until, write_script

PRELUDE = """
        import sys, time
        from workers import *

        def rows(item, count=20_000):
            for row in range(count):
                print(item, row, "é" * 50)

        add_workers(2)
"""


@contextlib.contextmanager
def unread(folder, source, prefix=(), **options):
    """A script whose output nobody reads yet."""
    argv, pipe = [*prefix, sys.executable, write_script(folder, PRELUDE + source)], subprocess.PIPE
    with psutil.Popen(argv, cwd=folder, stdout=pipe, stderr=pipe, encoding="utf-8", **options) as script:
        try:
            yield script
        finally:
            if script.poll() is None:
                script.kill()


def rows_by_item(script):
    found = {}
    for line in script.stdout:
        item, row, text = line.partition("] ")[2].split()
        assert text == "é" * 50
        found.setdefault(int(item), []).append(int(row))
    return found


@pytest.mark.slow
def test_the_script_waits_at_its_end_and_says_so(tmp_path):
    with unread(tmp_path, "        pmap(rows, range(4))") as script:
        assert "waiting for this script's reader" in script.stderr.readline()
        assert rows_by_item(script) == {item: list(range(20_000)) for item in range(4)}
        assert script.wait() == 0


def test_all_waits_when_the_temporary_folder_is_full_too(tmp_path):
    in_own_mounts = ["unshare", "--map-root-user", "--mount"]
    require(sys.platform == "linux" and not subprocess.call([*in_own_mounts, "true"]), "a small disk needs `unshare`")
    (small := tmp_path / "small").mkdir()
    prefix = [*in_own_mounts, "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"', "sh"]
    with unread(tmp_path, "        pmap(rows, range(4))", prefix, env=os.environ | {"TMPDIR": str(small)}) as script:
        assert "the temporary folder can keep no more" in script.stderr.readline()
        assert rows_by_item(script) == {item: list(range(20_000)) for item in range(4)}
        assert script.wait() == 0


@pytest.mark.slow
def test_a_timeout_and_ctrl_c_do_not_wait_for_the_reader(tmp_path):
    source = """
        try:
            remote_call_fetch(rows, ANY, 0, 10**9, timeout=1)
        except CallTimeout:
            print("timed out", file=sys.stderr, flush=True)
        time.sleep(1000)
    """
    with unread(tmp_path, source) as script:
        assert script.stderr.readline() == "timed out\n"
        family = script.children(recursive=True)
        script.send_signal(signal.SIGINT)
        assert script.wait(30) == -signal.SIGINT
        assert "the rest of the workers' output is skipped" in script.stderr.read()
    wait_until(lambda: not any(alive(process.pid) for process in family))


@pytest.mark.slow
def test_a_map_ends_only_when_a_slow_handler_has_had_its_records(tmp_path):
    source = """
        import logging

        class Slow(logging.Handler):
            def emit(self, record):
                time.sleep(0.001)  # the fault that is staged
                seen.append(record)

        seen = []
        logging.basicConfig(handlers=[Slow()])
        pmap(lambda item: [logging.error("step") for _ in range(1500)], range(2))
        print(len(seen))
    """
    with unread(tmp_path, source) as script:
        assert script.communicate() == ("3000\n", "")
