import os
import sys
import time

import pytest

from managers import ExternalManager
from tests.fixtures.wine import windows_path
from workers import CallTimeout, add_workers, pmap, remote_call, remote_call_fetch, remove_workers

pytestmark = pytest.mark.timeout(900)  # each native test has its own, shorter limit


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_the_native_tests_pass(wine, tmp_path, marks):
    options = ["--confcutdir=tests/windows", "-p", "no:cacheprovider", f"--basetemp={windows_path(tmp_path / 'a b')}"]
    there = wine.python("-u", "-m", "pytest", "tests/windows/native", "-v", "-m", marks, *options)
    there.stdin.close()
    with there.stdout:
        for line in there.stdout:  # as it comes, so that a hang shows where it is
            print(line, end="")
    assert there.wait() == 0


def test_a_windows_worker_joins_a_linux_driver(wine, cluster, tmp_path):
    theirs = wine.python("-c", "import sys; print(sys.version_info[:2])").communicate()[0].strip()
    if theirs != str(sys.version_info[:2]):
        pytest.skip(f"the lab's Windows Python is {theirs}, and a driver must have the same minor version")
    manager = ExternalManager()
    group = add_workers(manager)
    worker = wine.python("-m", "workers", "start", manager.address, cwd=tmp_path)
    worker.stdin.write(f"{manager.cookie}\r\n")
    worker.stdin.flush()
    group.wait(1, timeout=60)
    (id,) = group

    assert remote_call_fetch(lambda: (sys.platform, os.name), id) == ("win32", "nt")
    assert pmap(lambda x: x * x, range(50)) == [x * x for x in range(50)]
    call = remote_call(print, id, "grüße")
    call.result()
    assert call.logs == "grüße\n"
    with pytest.raises(CallTimeout):
        remote_call_fetch(lambda: time.sleep(60), id, timeout=0.2)

    remove_workers(id)
    assert worker.communicate()[0] == ""
    assert worker.returncode == 0
