"""Workers as the ranks of one mpiexec. The library uses it only to start them."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import Unpack, cast

from managers.base import ClusterManager, Options, PathLike, option_words
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.local_shell import LocalShell
from managers.script import explain_exit, worker_script
from managers.shell import Process, cache_folder, write_private

_job_numbers = itertools.count(1)

# mpiexec ends every rank when one dies of a signal, so each worker runs under a shell that outlives it.
# Ranks can outlive an mpiexec that is stopped while they start, so they also end when their script is removed.
_RANK = """\
trap : INT TERM USR1 USR2
export WORKERS_SLOT="${PMI_RANK:-${PMIX_RANK:-${OMPI_COMM_WORLD_RANK:-${PALS_RANKID:-$SLURM_PROCID}}}}"
export WORKERS_LOCAL_RANK="${MPI_LOCALRANKID:-${OMPI_COMM_WORLD_LOCAL_RANK:-${PALS_LOCAL_RANKID:-$SLURM_LOCALID}}}"
[ -r "$0" ] || echo "workers: cannot read $0 on $(uname -n). MPIManager needs a home folder that the hosts share."
(
    trap '' INT TERM USR1 USR2
    while sleep 1; do [ -e "$0" -o ! -x "${0%/*}" ] || kill -KILL 0; done
) >/dev/null 2>&1 &
"$(command -v bash || echo /bin/sh)" "$0" </dev/null; code=$?
kill -KILL $!
echo "workers: rank $WORKERS_SLOT ended with code $code on $(uname -n)"
"""

# By default Open MPI binds a rank to one core, whatever `cpus` says, and each mpiexec starts again at the first core.
_UNBOUND = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
"""The variables that turn binding off in Open MPI 4 and 5. Other launchers ignore them."""
_PLACING_FLAG = r"bind|map-?by|mapping|rank-?file|^-rf$|^--?cpus?-"
_PLACING_VARIABLE = r"(OMPI|PRTE)_MCA_\w*(binding|mapping)_policy"


class MPIOptions(Options, total=False):
    mpiexec: PathLike | None
    options: str | Sequence[str] | None


class MPIManager(ClusterManager):
    """Starts workers with mpiexec, usually inside an allocation. The hosts must share the home folder.

    Takes the options of `ClusterManager`, and:

    Args:
        n: how many ranks. Default: 1.
        mpiexec: the launcher, if not the `mpiexec` on PATH.
        options: more of its flags, such as `["-f hosts.txt", "-ppn 4"]`.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    Calls travel over the usual links, and workers can use MPI themselves in a gang. `cpus` and `gpus` are not passed
    to the launcher.

    The manager stops Open MPI from binding each rank to one core, unless you bind or map ranks yourself, in `options`
    or with MCA variables. If another launcher binds ranks, give it the flag that matches `cpus`. Open MPI starts no
    more ranks than it has slots, unless you pass `options="--oversubscribe"`.
    """

    option_types = MPIOptions
    has_ranks = True

    def __init__(self, n: int | None = None, **options: Unpack[MPIOptions]) -> None:
        super().__init__(n, **cast(Options, options))
        self.mpiexec = str(options.get("mpiexec") or "mpiexec")
        items = options.get("options") or ()
        self.flags = [word for item in ([items] if isinstance(items, str) else items) for word in option_words(item)]
        if {"-n", "--n", "-np", "--np"} & set(self.flags):
            raise ValueError("options cannot hold -n: give the number of workers as the first argument")

    def launch(self, request: Request) -> Sequence[Launch]:
        shell, job_id, count = LocalShell(), f"mpi-{next(_job_numbers)}", request.count or self.n or 1
        # Only the first rank would get mpiexec's standard input.
        path = f"{cache_folder(shell)}/{request.name}.sh"
        script = worker_script(
            self, [*request.args, shell.address(request)], env={"WORKERS_JOB": job_id}, secret=request.secret
        )
        command = [self.mpiexec, *self.flags, "-n", str(count)]
        with contextlib.ExitStack() as held:
            held.callback(shell.guard(["rm", "-f", path]))
            held.callback(shell.run, ["rm", "-f", path])
            write_private(shell, path, script)
            try:
                process = shell.start([*command, "/bin/sh", "-c", _RANK, path], env=self._binding())
            except ManagerError as error:
                raise ManagerError(f"{error}\nLoad an MPI module first, or pass mpiexec= its path.") from None
            held.callback(process.stop)
            return [_Ranks(self, process, job_id, count, shlex.join(command), held.pop_all())]

    def _binding(self) -> dict[str, str]:
        """The variables that turn binding off.

        There are none if the user places the ranks, since Open MPI refuses some placements without binding.
        """
        by_flag = any(re.search(_PLACING_FLAG, word) for word in self.flags)
        return {} if by_flag or any(re.fullmatch(_PLACING_VARIABLE, name) for name in os.environ) else _UNBOUND


class _Ranks(Launch):
    def __init__(
        self, manager: MPIManager, process: Process, job_id: str, count: int, command: str, held: contextlib.ExitStack
    ) -> None:
        self.job_id, self.count, self.command = job_id, count, command
        self._manager, self._process, self._held = manager, process, held
        self._ending = Ending.EXITED

    def status(self) -> Status:
        code = self._process.poll()
        ended = re.findall(r"workers: rank (\d+) ended with code (\d+) on (\S+)", self.output())
        reason, fix = ("", "") if code is None else (f"mpiexec exited with code {code}", "")
        for rank, rank_code, host in [entry for entry in ended if entry[1] != "0"][:1]:
            meaning, fix = explain_exit(self._manager, int(rank_code))
            reason = f"rank {rank} on {host}, {meaning}"
        if code is None:
            return Status(State.RUNNING, reason, fix=fix, exited=frozenset(int(rank) for rank, *_ in ended))
        return Status(State.ENDED, reason, self._ending, fix)

    def output(self) -> str:
        return self._process.output()

    def cancel(self) -> None:
        if self._process.poll() is None:
            self._ending = Ending.CANCELLED
        self._held.close()
