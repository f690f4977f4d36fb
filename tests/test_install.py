"""The distribution as a user gets it: installed into an empty environment, and run from another folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require

ROOT = Path(__file__).parent.parent


def run(*argv, cwd=None):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_a_clean_install(tmp_path, slurm, outside_network, source):
    if source == "wheel":
        run(*outside_network, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("hpc_workers-*.whl")
    else:
        require((ROOT / ".git").exists() and shutil.which("git"), "needs git, and a clone rather than an archive")
        requirement = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    run(*outside_network, scripts / "pip", "install", requirement)

    project = tmp_path / "my project"
    project.mkdir()
    example = shutil.copy(ROOT / "examples" / "percolation.py", project)
    assert run(scripts / "python", example, "--trials", "8", cwd=project).startswith("4 workers")
    assert run(scripts / "python", example, "--trials", "8", "--slurm", cwd=project).startswith("8 workers")
    run(scripts / "workers", "doctor", cwd=project)
    [site] = (tmp_path / "env" / "lib").glob("*/site-packages")
    assert (site / "workers" / "py.typed").exists() and (site / "managers" / "py.typed").exists()
    assert not (site / "tests").exists() and not (site / "numpy").exists()
