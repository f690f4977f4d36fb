"""Others' managers: the one in the docs, and how they are found. tests/test_docs.py runs the rest of the page."""

import subprocess
import sys
import tomllib

import pytest

import managers
from managers import GridEngineManager, ManagerError, SlurmManager, find_manager
from tests.support import run_script
from tests.test_docs import ROOT, blocks_of


@pytest.fixture
def page(tmp_path):
    blocks = blocks_of((ROOT / "docs" / "sites.md").read_text(encoding="utf-8"))
    for block in blocks:
        if block.mark == "file" and block.language == "python":
            (tmp_path / block.detail).write_text(block.code)
    return blocks


def install(folder, package, **points):
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    lines = [f"{name} = {value}" for name, value in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[hpc_workers.managers]", *lines]))


@pytest.mark.slow
def test_the_documented_manager_passes_the_documented_contract(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "test_nice.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout


def test_the_documented_entry_point_is_found(page, tmp_path):
    [declared] = [tomllib.loads(block.code) for block in page if block.language == "toml"]
    install(tmp_path, "nice", **declared["project"]["entry-points"]["hpc_workers.managers"])
    source = """
        from managers import NiceManager, find_manager
        print(NiceManager.__module__, find_manager("nice") is NiceManager)
    """
    assert run_script(tmp_path, source).stdout == "nice_manager True\n"


@pytest.mark.parametrize("name", ["gridengine", "Grid-Engine", "GRID_ENGINE", "GridEngineManager"])
def test_spelling_does_not_matter(name):
    assert find_manager(name) is GridEngineManager


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(LookupError, match=r"Did you mean SlurmManager\? There are .*PBSManager"):
        find_manager("slrum")
    assert not hasattr(managers, "SlrumManager")


def test_a_faulty_package_is_named_and_harms_no_other(tmp_path, monkeypatch):
    install(tmp_path, "one", Broken="no_such_module:X", Odd="os:getcwd", Twice="a:B", SlurmManager="os:getcwd")
    install(tmp_path, "two", Twice="c:D")
    monkeypatch.syspath_prepend(tmp_path)
    for name, message in {"broken": "no_such_module", "odd": "not a ClusterManager", "twice": "a:B and as c:D"}.items():
        with pytest.raises(ManagerError, match=message):
            find_manager(name)
    assert find_manager("slurm") is SlurmManager
