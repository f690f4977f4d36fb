"""Scripts that are run in each of the places where a call can run."""

import os
import re
import textwrap

import pytest

from tests.fixtures.far import write_files
from tests.support import run_script

PRELUDE = """\
import importlib, os, pathlib, sys
from managers import LocalManager, SlurmManager, SSHManager
from workers import *

def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")

def notes_of(function, *args):
    return " ".join(error_of(function, *args).__notes__)

def one(f):
    return run(lambda _: f(), [0])[0]
"""
LIVE = """
def start(n=2, **options):
    return add_workers({manager})

def run(f, *iterables, **options):
    return pmap(f, *iterables, **options)

def fetch(f, *args):
    return remote_call_fetch(f, ANY, *args)
"""
DETACHED = """
registry = Registry(os.path.abspath("runs"))

def start(n=2, **options):
    global make_manager
    make_manager = lambda: {manager}

def run(f, *iterables, **options):
    return registry.map(make_manager(), f, *iterables, **options).result(80)

def fetch(f, *args):
    return registry.submit(make_manager(), f, *args).result(80)
"""
ABOUT_THE_PLACE = re.compile(r"no worker was added|`Registry.submit` starts one process")
"""Advice that these scripts earn by how they are run, and that has nothing to do with their state."""


class Scripts:
    """In a script, `start()` gives it somewhere to run, and `run` and `fetch` are a map and a call there."""

    def __init__(self, folder, place, request):
        self.folder, self.place = folder, place
        manager = "LocalManager(n, **options)"
        if "slurm" in place:
            request.getfixturevalue("slurm")
            manager = "SlurmManager(n, **options)"
        elif place == "ssh":
            sshd = request.getfixturevalue("sshd")
            manager = f"SSHManager([({sshd.host!r}, n)], ssh_config={str(sshd.config)!r}, **options)"
        self._prelude = PRELUDE + (DETACHED if "job" in place else LIVE).format(manager=manager)

    def write(self, files):
        write_files(self.folder, files)

    def run(self, source, *, before="", **env):
        """Returns its standard error. `before` comes ahead of the import of `workers`."""
        env = os.environ | {"XDG_CACHE_HOME": str(self.folder.parent / "cache")} | env
        text = textwrap.dedent(before) + "\n" + self._prelude + textwrap.dedent(source)
        printed = run_script(self.folder, text, env=env, timeout=110).stderr
        return "".join(line for line in printed.splitlines(keepends=True) if not ABOUT_THE_PLACE.search(line))

    def run_quietly(self, source, **options):
        printed = self.run(source, **options).splitlines()
        assert not [line for line in printed if "waiting for" not in line and "The job" not in line]


def _slow(*places):
    return [pytest.param(place, marks=pytest.mark.slow) for place in places]


@pytest.fixture
def local(tmp_path, request):
    return Scripts(tmp_path, "local", request)


@pytest.fixture
def detached(tmp_path, request):
    return Scripts(tmp_path, "job", request)


@pytest.fixture(params=["local", *_slow("job")])
def both(tmp_path, request):
    return Scripts(tmp_path, request.param, request)


@pytest.fixture(params=["local", *_slow("job", "ssh", "slurm", "slurm job")])
def anywhere(tmp_path, request):
    return Scripts(tmp_path, request.param, request)
