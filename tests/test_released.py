"""Programs that were written against a release still run, and what it stored still opens.

Each release is taken from the project's own history, with its examples, its docs and its library.
"""

import os
import subprocess
import sys
import textwrap

import pytest

from tests import test_docs
from tests.support import run_script

RELEASES = ["0504d45"]
EARLIER = ["3c0e0b5"]
"""Their programs may need changes, but what they stored still opens."""
pytestmark = pytest.mark.long


def git(*words):
    return subprocess.run(["git", "-C", test_docs.ROOT, *words], capture_output=True, check=True).stdout


def pages_of(release):
    try:
        return [
            (release, page) for page in git("ls-tree", "--name-only", release, "README.md", "docs/").decode().split()
        ]
    except (OSError, subprocess.CalledProcessError):
        return []


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    def of(release):
        if not pages_of(release):
            pytest.skip("needs a clone with its history")
        if not (folder := tmp_path_factory.getbasetemp() / release).exists():
            folder.mkdir()
            subprocess.run(["tar", "-x", "-C", folder], input=git("archive", release), check=True)
        return folder

    return of


@pytest.mark.parametrize(("release", "page"), [one for r in RELEASES for one in pages_of(r) if one[1].endswith(".md")])
def test_the_examples_in_its_docs_run(checkout, release, page, tmp_path, request):
    test_docs.run_page(checkout(release) / page, tmp_path, request)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "example", ["percolation.py --trials 40", "sklearn_search.py", "training.py direct --epochs=5"]
)
def test_its_examples_run(checkout, release, example, tmp_path):
    script, *flags = example.split()
    argv = [sys.executable, checkout(release) / "examples" / script, *flags]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.parametrize("release", [*EARLIER, *RELEASES])
def test_its_journals_and_registries_open_whole(checkout, release, tmp_path):
    source = """
        import dataclasses, sys, workers
        from managers import LocalManager

        @dataclasses.dataclass
        class Fit:
            value: int

        def fit(x):
            open(f"ran-{x}", "x").close()  # fails if it runs again
            return Fit(1 // (x - 5))

        workers.add_workers(1)
        print(workers.__file__)
        print(workers.pmap(fit, range(3), journal="journal"))
        registry = workers.Registry("runs")
        job = registry["fits"] if "fits" in sys.argv else registry.map(LocalManager(1), fit, [4, 5, 6], name="fits")
        job.wait()
        print(job.results(), job.errors())
    """
    then = run_script(tmp_path, source, env=os.environ | {"PYTHONPATH": str(checkout(release))}).stdout.splitlines()
    now = run_script(tmp_path, "import sys; sys.argv.append('fits')" + textwrap.dedent(source)).stdout.splitlines()
    assert release in then[0] and release not in now[0]
    assert now[1:] == then[1:] and "ZeroDivisionError" in now[2]
