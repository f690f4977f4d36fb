"""Generated scripts print the same on workers as they do serially. `DIFFERENTIAL_SEEDS=500` tries more of them."""

import os
import subprocess
import sys

import pytest

from tests.fixtures.far import write_files
from tests.snapshot.scripts import Writer
from tests.support import run_script

SEEDS = sorted({*range(int(os.environ.get("DIFFERENTIAL_SEEDS", 20))), 3076})
"""In the last, a module imports a function that the script has put into another and then replaces."""


def printed(folder, files, place):
    write_files(folder, files)
    env = os.environ | {"XDG_CACHE_HOME": str(folder.parent / "cache"), "XDG_STATE_HOME": str(folder / "state")}
    try:
        done = run_script(folder, files["script.py"], env=env | {"PLACE": place})
    finally:
        if place == "named":
            subprocess.run([sys.executable, "-m", "workers", "stop", "shared"], env=env, capture_output=True)
    assert "hpc-workers" not in done.stderr or place == "named"
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script_agrees_with_itself(tmp_path, seed):
    place, steps = {8: ("named", 30), 9: ("job", 12)}.get(seed % 10, ("workers", 60))
    reloads = seed % 3 == 0
    files = Writer(seed).project(steps, reloads=reloads)
    if place == "named":  # it has modules of the same names, and runs while the first script has calls out
        write_files(tmp_path / "other", other := Writer(-seed).project(steps))
    serial, parallel = (printed(tmp_path, files, one) for one in ("serial", place))
    for wanted, got in zip(serial, parallel, strict=True):
        assert got == wanted or (reloads and got.endswith(" refused"))
    if place == "named":
        assert (tmp_path / "other/printed").read_text().splitlines() == printed(tmp_path / "other", other, "serial")
