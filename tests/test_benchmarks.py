"""The instruments work. Nothing here judges a speed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the instruments read /proc")


def instrument(name, *arguments):
    argv = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=220)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def test_a_partial_comparison_is_printed_and_leaves_the_page_alone():
    page = (ROOT / "docs" / "performance.md").read_text()
    printed = instrument("compare", "--quick", "--rows=round-trip", "--peers=workers,pool,julia", "--julia=no-julia")
    assert "at most 0.7x Pool" in printed
    assert "Julia was left out of round-trip" in printed
    assert (ROOT / "docs" / "performance.md").read_text() == page


def test_the_cluster_paths_floors_and_targets_are_measured(hosts, sshd):
    printed = instrument("compare", "--quick", "--rows=array,kept,imports", "--peers=tls,tls-socket,cat")
    for words in ("at least 0.8x a bare TLS socket", "kept value | 0.", "round trips | | at most 10"):
        assert words in printed


def test_commands_and_files_are_measured(sshd):
    printed = instrument("compare", "--quick", "--rows=commands,file", "--peers=workers,cli,ssh,scp")
    assert "at least 0.8x scp" in printed and "not run" not in printed


def test_the_floors_are_measured(sshd):
    assert "a bare TLS server with 4 links" in instrument("floors", "--quick")


@pytest.mark.slow
def test_simulated_workers_speak_the_protocol():
    assert "figure leave" in instrument("measure_growth", "simulated", "4", "0.1")
    assert "figure fleet-item" in instrument("measure_growth", "fleet", "4", "0")


@pytest.mark.long
@pytest.mark.timeout(240)
def test_maps_come_through_every_kind_of_fault():
    programs = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "munged", "nft")]
    require(all(programs) and os.geteuid() == 0, "needs root and `apt install slurm-wlm munge nftables`")
    printed = instrument("chaos", "--faults=13")
    assert "13 faults" in printed and "the right bytes" in " ".join(printed.split())
    assert "each right and delivered once" in printed and "All other results were right" in printed
