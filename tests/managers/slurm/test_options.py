"""Mistakes are refused before anything is submitted, and the script can be read beforehand."""

from datetime import timedelta

import pytest

from managers import SlurmManager


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partiton": "a"}, "Did you mean 'partition'"),
        ({"mode": "salloc"}, "mode must be one of"),
        ({"memory": 2000}, "memory needs a number and a unit"),
        ({"memory": "0G"}, "more than zero"),
        ({"time": 30}, "time needs a unit"),
        ({"time": "30"}, "time needs a unit"),
        ({"time": "3 weeks"}, "time needs a unit"),
        ({"time": "1m", "warn_before": "2m"}, "shorter than time"),
        ({"partition": "a\nrm -rf b"}, "line break"),
        ({"options": ["--comment=a\nb"]}, "line break"),
        ({"options": ["-J", "mine"]}, "cannot hold --job-name"),
        ({"options": "--exclusive --array=1-3"}, "mode='array'"),
        ({"options": ["exclusive"]}, "not a flag"),
        ({"options": {"constraint": "fast"}}, "list of texts"),
        ({"cluster": "a,b"}, "one cluster"),
        ({"mode": "srun", "template": lambda job, command: command}, "needs the mode"),
    ],
)
def test_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SlurmManager(2, **options)


@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        ("90s", 2),
        ("1h30m", 90),
        (" 1.5 Hours ", 90),
        ("10:30", 11),
        ("01:30:00", 90),
        ("1-12", 2160),
        (timedelta(1), 1440),
    ],
)
def test_times(time, minutes):
    assert f"#SBATCH --time={minutes}\n" in SlurmManager(2, "sbatch", time=time).script()


@pytest.mark.parametrize(("memory", "megabytes"), [("2G", 2048), ("1.5 GiB", 1536), ("500mb", 500), ("1K", 1)])
def test_sizes(memory, megabytes):
    assert f"#SBATCH --mem={megabytes}M\n" in SlurmManager(2, "array", memory=memory).script()


def test_memory_is_for_each_worker():
    script = SlurmManager(4, cpus=2, memory="2G", time="1h", qos="fast", options="-C 'a|b' --exclusive").script()
    assert "srun --cpus-per-task=2 --mem-per-cpu=1024M --time=60 --qos=fast --mpi=none -C 'a|b' --exclusive" in script
    assert "--ntasks=4" in script
