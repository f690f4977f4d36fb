"""States and reasons that the Slurm of these tests cannot be brought to give, in squeue's own format."""

import pytest

from managers import Ending, State
from managers.slurm.reports import parse_squeue


def row(state, reason="None"):
    return f"7|N/A|7|{state}|{reason}|0|1|N/A|||N/A|5:00|1|1|main|workers-1\n"


@pytest.mark.parametrize(
    ("state", "reason", "expected", "ending"),
    [
        ("PENDING", "launch failure limit exceeded requeued held", State.QUEUED, Ending.NEVER_STARTS),
        ("PENDING", "user env retrieval failed requeued held", State.QUEUED, Ending.NEVER_STARTS),
        ("REQUEUE_HOLD", "JobHoldMaxRequeue", State.QUEUED, Ending.NEVER_STARTS),
        ("RESV_DEL_HOLD", "ReservationDeleted", State.QUEUED, Ending.NEVER_STARTS),
        ("PENDING", "JobHeldUser", State.QUEUED, None),
        ("EXPEDITING", "None", State.QUEUED, None),
        ("REVOKED", "None", State.UNKNOWN, None),
        ("NOT_YET_INVENTED", "None", State.UNKNOWN, None),
    ],
)
def test_status(state, reason, expected, ending):
    (info,) = parse_squeue(row(state, reason))
    assert (info.status.state, info.status.ending) == (expected, ending)


def test_a_federations_job_is_where_it_runs():
    assert [info.status.state for info in parse_squeue(row("RUNNING") + row("REVOKED"))] == [State.RUNNING]
