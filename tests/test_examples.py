import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "percolation.py"


@pytest.mark.parametrize(
    ("flags", "count"), [([], 4), pytest.param(["--slurm", "--partition", "short"], 8, marks=pytest.mark.slow)]
)
def test_the_main_example_finds_the_threshold(request, tmp_path, flags, count):
    if flags:
        request.getfixturevalue("slurm")
    argv = [sys.executable, EXAMPLE, "--trials", "60", *flags]
    printed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.startswith(f"{count} workers on ")
    assert float(re.search(r"threshold: (\S+)", printed)[1]) == pytest.approx(0.5927, abs=0.01)
    assert not list(tmp_path.iterdir())
