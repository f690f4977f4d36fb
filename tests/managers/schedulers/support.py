import time

import pytest

from managers import State
from tests.fixtures.schedulers import STAND_INS, with_real
from tests.support import wait_until

AWKWARD = "a b'c\"d $HOME $(id) `id` 100% * #"


def sites(*names, real=True):
    """Run on these schedulers, or on all. The real ones take seconds for each job, so they are in the slow group.

    So is Torque, which shares most of its code with PBS. Unless `real` is false, a stand-in brings along the real
    system, where that is installed.
    """
    names = names or ("gridengine", "htcondor", *STAND_INS)
    names = with_real(*names) if real else names
    marked = [pytest.param(name, marks=() if name in ("pbs", "lsf", "flux") else pytest.mark.long) for name in names]
    return pytest.mark.parametrize("site", marked, indirect=True)


def wait_for(scheduler, ids, holds=lambda info: info.status.state is State.ENDED):
    """The jobs' entries, once `holds` is true of each."""

    def look():
        time.sleep(0.1)
        infos = list(scheduler.status(ids).values())
        return all(map(holds, infos)) and infos

    return wait_until(look, 60, f"the jobs {ids}")
