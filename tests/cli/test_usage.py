"""Command lines that make no sense, whatever the site has."""

import pytest

from tests.cli.support import workers

COMPLAINTS = {
    "cancel": "or give --all",
    "cancel 12 --all": "but not both",
    "cancel 12 -o via=login": "-o needs --on",
    "status -o via=login": "-o needs --on",
    "doctor --host": "--host needs the host's name",
    "doctor local -o env=NAME": "-o env=NAME=value",
    "script slurm -o template=job.sh": "takes a function",
    "start nowhere": "'nowhere' is not an address",
    "stop a/b": "'a/b'",
}


@pytest.mark.parametrize("line", COMPLAINTS)
def test_the_status_is_2_and_the_usage_is_shown(queue_file, line):
    done = workers(*line.split(), status=2)
    assert done.stderr.startswith("usage:") and COMPLAINTS[line] in done.stderr
    assert not done.stdout
