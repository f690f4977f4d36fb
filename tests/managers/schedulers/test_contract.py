"""Every manager of ours passes the published contract, and a manager that breaks it does not."""

import pytest

from managers import Launch, LocalManager, MPIManager, SlurmManager, SSHManager, State, Status
from tests.managers.schedulers.support import sites
from workers.testing import ManagerContract


class Contract(ManagerContract):
    patience = 50


class TestLocal(Contract):
    def make(self, n, **options):
        return LocalManager(n, **options)


class TestSSH(Contract):
    @pytest.fixture(autouse=True)
    def _server(self, sshd):
        self.sshd = sshd

    def make(self, n, **options):
        return SSHManager([(self.sshd.host, n)], ssh_config=self.sshd.config, **options)


@pytest.mark.usefixtures("mpi")
class TestMPI(Contract):
    def make(self, n, **options):
        return MPIManager(n, **options)


class TestSlurm(Contract):
    @pytest.fixture(
        autouse=True, params=["srun", *(pytest.param(m, marks=pytest.mark.long) for m in ("sbatch", "array"))]
    )
    def _mode(self, request, slurm):
        self.mode = request.param

    def make(self, n, **options):
        return SlurmManager(n, self.mode, **options)

    @pytest.mark.usefixtures("slurm_cgroup")
    def test_cancelling_ends_workers_that_have_not_joined(self):
        """It cancels just as `setup` forks, and only a Slurm with control groups never loses such a process."""
        super().test_cancelling_ends_workers_that_have_not_joined()


@sites()
class TestSchedulers(Contract):
    @pytest.fixture(autouse=True)
    def _site(self, site):
        self.make = site.Manager


class Faulty(Launch):
    """A local launch that hides its output, and only pretends to cancel."""

    def __init__(self, real):
        self.real, self.job_id, self.count, self.command, self.over = real, real.job_id, real.count, "", False

    def status(self):
        return Status(State.ENDED) if self.over else self.real.status()

    def output(self):
        return ""

    def cancel(self):
        self.over = True


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        ("test_a_failed_start_is_explained_with_its_output", "does not say 'no licence left'"),
        ("test_cancelling_ends_workers_that_have_not_joined", r"process \d+ is left"),
    ],
)
def test_a_faulty_manager_fails_the_contract(check, complaint):
    launches = []

    class FaultyManager(LocalManager):
        def launch(self, request):
            launches.extend(super().launch(request))
            return list(map(Faulty, launches))

    contract = ManagerContract()
    contract.make, contract.patience = FaultyManager, 2 if "cancel" in check else 50
    try:
        with pytest.raises(AssertionError, match=complaint):
            getattr(contract, check)()
    finally:
        for launch in launches:
            launch.cancel()
