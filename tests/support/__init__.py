"""Small tools that many tests share."""

import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest


def wait_until(condition, timeout=20, what=None):
    """Poll until `condition()` is true, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"still waiting after {timeout} s for {what or condition}")
        time.sleep(0.02)
    return value


def require(present, how_to_get_it):
    """Skip where a real system is missing; in CI that is a failure."""
    if not present:
        (pytest.fail if os.environ.get("WORKERS_REQUIRE_SYSTEMS") else pytest.skip)(how_to_get_it)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def run_script(folder, source, *, prefix=(), timeout=90, check=True, **options):
    """Run `source` as a user's script in `folder`."""
    argv = [*prefix, sys.executable, str(write_script(folder, source))]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
