"""Scripts that map in each of the ways that there are. `run(f, *iterables, **options)` gives the results."""

import textwrap

import pytest

COMMON = """
import contextlib, subprocess, time
from pathlib import Path
from managers import SSHManager
from workers import *

def tree(folder="runs"):
    return {str(one.relative_to(folder)): one.read_text() for one in Path(folder).rglob("*") if one.is_file()}

def raised(f, *args, **options):
    return error_of(lambda: f(*args, **options))
"""
WAYS = {
    "script": "run = pmap",
    "local": "add_workers(2); run = pmap",
    "far": "add_workers(far(2)); run = pmap",
    "journal": "add_workers(far(2)); run = lambda *args, **options: pmap(*args, journal='journal', **options)",
    "named": """
        import atexit
        cluster = attach("scan", lease=20)
        atexit.register(subprocess.run, [sys.executable, "-m", "workers", "stop", "scan"])
        add_workers(far(2))
        run = lambda *args, **options: pmap(*args, name="map", **options)
    """,
    "job": """
        run = lambda *args, **options: Registry("../jobs").map(far(2), *args, name="map", **options).result()
    """,
}
STORED = ["journal", "named", "job"]


def ways(*names):
    marks = {"named": pytest.mark.slow, "job": pytest.mark.slow}
    return pytest.mark.parametrize("way", [pytest.param(name, marks=marks.get(name, ())) for name in names or WAYS])


def run_in(project, way, source):
    base = project.folder.parent
    (base / "tmp").mkdir(exist_ok=True)
    places = {"TMPDIR": base / "tmp", "XDG_STATE_HOME": base / "state", "XDG_CACHE_HOME": base / "cache"}
    text = "\n".join([COMMON, textwrap.dedent(WAYS.get(way, "")), textwrap.dedent(source)])
    done = project.run(text, **{name: str(path) for name, path in places.items()})
    assert not list(project.folder.rglob(".draft*")) and not list(base.glob("tmp/*/scratch/*"))
    return done
