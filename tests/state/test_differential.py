"""Generated scripts print the same on workers as they do serially. `DIFFERENTIAL_SEEDS=500` tries more of them."""

import os

import pytest

from tests.fixtures.far import write_files
from tests.state.scripts import Writer
from tests.support import run_script

SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", 20)))


@pytest.mark.heavy
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script_agrees_with_itself(tmp_path, seed):
    place, steps = ("job", 12) if seed % 10 == 9 else ("workers", 60)
    files = Writer(seed).project(steps)
    write_files(tmp_path, files)
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path.parent / "cache")}
    serial, parallel = (run_script(tmp_path, files["script.py"], env=env | {"PLACE": one}) for one in ("serial", place))
    assert parallel.stdout.splitlines() == serial.stdout.splitlines()
    assert "hpc-workers" not in parallel.stderr
