import contextlib

import psutil
import pytest

from tests.support import wait_until
from workers import Registry


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """In a folder whose name a careless script would trip over. Its jobs are gone after the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    monkeypatch.setenv("JOBS_OF_TEST", str(tmp_path))
    with Registry(tmp_path / "it's $my 100% *régistry*") as fresh:
        fresh.folder = tmp_path / "it's $my 100% *régistry*"
        yield fresh
        for name, status in fresh.status().items():
            if status.state in ("queued", "running"):
                fresh[name].cancel()
    wait_until(lambda: not list(processes_of_test(tmp_path)), 60, "the jobs' processes to end")


def processes_of_test(tmp_path):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            mine = process.environ().get("JOBS_OF_TEST") == str(tmp_path)
            if mine and any("start_worker" in word or "workers.jobs" in word for word in process.cmdline()):
                yield process
