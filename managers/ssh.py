"""Workers on machines that the user can log in to."""

import itertools
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, Unpack, cast

from managers.base import ClusterManager, Options, PathLike
from managers.environments import with_environment
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from managers.remote.destination import Destination, Route
from managers.remote.machines import Count, Machines, Spec, parse_specs, read_machine_file
from managers.remote.transport import LoginFailed
from managers.script import explain_exit, script_command, worker_script
from managers.shell import LoginLost, Process, Shell, shell_for


class SSHOptions(Options, total=False):
    ssh_config: PathLike | None
    ssh_command: str | Sequence[PathLike] | None


class SSHManager(ClusterManager):
    """Starts workers on other machines, through one SSH login each. No port is opened to the network.

    By default workers use the driver's interpreter and folder where those exist on their machine, and otherwise a
    Python of the same minor version from PATH, and the home folder.

    Takes the options of `ClusterManager`, and:

    Args:
        hosts: each `"[count*][user@]host[:port]"` or `(host, count)`. A count is a number or `"auto"`, for as many
            workers as fit that machine's CPUs. The default is 1.
        ssh_config: a file to read instead of `~/.ssh/config`.
        ssh_command: log in with this program, which takes OpenSSH's options, as in `"ssh -i key"`.

    Raises:
        TypeError: an unknown option, or a host that is neither text nor a pair.
        ValueError: a malformed host or count, or a missing `ssh_config`.

    Hosts:
        - A host may be an alias from your ssh_config, `[2001:db8::1]:22`, `host slots=4`, or a range such as
          `node[01-04,07]` of up to 100,000 hosts. A repeated host adds to its count. Julia's bind address after a host
          is accepted and unused.
        - Hosts start in parallel: 32 logins at a time, and 8 to any one server or jump host, which stays within sshd's
          default MaxStartups.
        - A host that fails makes `add_workers` raise, unless `min_workers` can be met without it.
        - When a group grows, new workers are spread over the hosts in proportion to their counts.

    Defaults on the far side:
        - `cpus` is 1, which limits BLAS and OpenMP threads.
        - With `setup`, a Python on PATH comes before the driver's. `setup` finds the modules that bash's login profile
          adds.
        - `~/` in `python` and `cwd` is the home folder there.

    Logins, also for `via=`:
        - asyncssh logs in, unless you give `ssh_command`, or the host's configuration has ControlPath, ProxyJump,
          ProxyCommand, a relaxed StrictHostKeyChecking, Kerberos, PKCS#11 or another setting that asyncssh treats
          differently. Then the ssh program does. It is also tried if asyncssh fails.
        - Where ssh is not installed, asyncssh does it all, including the agent and ProxyJump, and accepts no new host
          key.
        - Connecting may take ConnectTimeout, or 15 s if that is unset, and the rest of the login 30 s more.
    """

    option_types = SSHOptions
    builds_on_each_host = True

    def __init__(self, hosts: str | Iterable[Spec] | Mapping[str, Count], **options: Unpack[SSHOptions]) -> None:
        self._machines = parse_specs(hosts)
        counts = [count for count in self._machines.values() if count != "auto"]
        super().__init__(sum(counts) if len(counts) == len(self._machines) else None, **cast(Options, options))
        route = Route.of(self.hosts[0][0], options.get("ssh_config"), options.get("ssh_command"))
        self.ssh_config, self.ssh_command = route.config, route.ssh_command
        self._launches: list[_HostLaunch] = []
        self._unreachable: set[Destination] = set()

    @classmethod
    def from_file(cls, path: PathLike, **options: Unpack[SSHOptions]) -> Self:
        """Read the hosts from a machine file: one a line, with `#` for comments.

        Raises:
            OSError: the file cannot be read.
            ValueError: a line is malformed, or there is no host.

        The file is UTF-8, or UTF-16 with a byte-order mark, and at most 1 MiB. A bare `host:4` is refused, since MPICH
        means a count by it and SSH a port. Write `4*host` or `1*host:4`. Numbers above 400, and 22, are ports.
        """
        return cls([(str(host), count) for host, count in read_machine_file(path).items()], **options)

    @property
    def hosts(self) -> list[tuple[str, Count]]:
        """Each host once, with its number of workers."""
        return [(str(host), count) for host, count in self._machines.items()]

    def launch(self, request: Request) -> Sequence[Launch]:
        self._launches = [launch for launch in self._launches if launch.status().state is not State.ENDED]
        shares = self._machines if request.count is None else self._spread(request.count)
        launches = [
            _HostLaunch(self, request, host, count, self._free_ranks(host, count)) for host, count in shares.items()
        ]
        self._launches += launches
        return launches

    def __repr__(self) -> str:
        specs = [host if count == 1 else f"{count}*{host}" for host, count in self.hosts]
        return f"SSHManager({specs if len(specs) <= 4 else [*specs[:3], '...']})"

    def _spread(self, total: int) -> Machines:
        """Share new workers among the hosts. Each goes to the reachable one that is least full for its own count."""
        largest = max((count for count in self._machines.values() if count != "auto"), default=1)
        room = {host: largest if count == "auto" else count for host, count in self._machines.items()}
        running: Counter[Destination] = Counter()
        for launch in self._launches:
            running[launch.host] += launch.count or room[launch.host]
        added: Counter[Destination] = Counter()
        for _ in range(total):
            added[min(room, key=lambda h: (h in self._unreachable, (running[h] + added[h]) / room[h]))] += 1
        return dict(added)

    def _free_ranks(self, host: Destination, count: Count) -> range:
        """Ranks that no running worker on the host has. Workers pick their GPUs by rank."""
        size = 1 if count == "auto" else count
        taken = {rank for launch in self._launches if launch.host == host for rank in launch.ranks}
        spans = (range(first, first + size) for first in itertools.count())
        return next(span for span in spans if taken.isdisjoint(span))


class _HostLaunch(Launch):
    """The workers of one host. It logs in from its own thread, so that a slow or broken host holds up no other."""

    def __init__(self, manager: SSHManager, request: Request, host: Destination, count: Count, ranks: range) -> None:
        self.host, self.ranks = host, ranks
        self.job_id = str(host)
        self.count = None if count == "auto" else count
        words = [manager.python or "python", *manager.python_arguments, *request.args]
        self.command = f"{shlex.join(words)} (over SSH, on {host})"
        self._manager = manager
        self._lock = threading.Lock()
        self._shell: Shell | None = None
        self._process: Process | None = None
        self._verdict: Status | None = None
        self._login_output = ""
        self._stage = f"logging in to {host}"
        env = {"WORKERS_COUNT": str(count), "WORKERS_JOB": self.job_id, "WORKERS_CPUS": "1"}
        env["WORKERS_LOCAL_RANK"] = str(ranks.start)
        threading.Thread(target=self._start, args=(request, env), name=f"workers-ssh-{host}", daemon=True).start()

    def status(self) -> Status:
        if self._verdict is None and self._process is not None:
            try:
                if (code := self._process.poll()) is not None:
                    reason, fix = explain_exit(self._manager, code)
                    self._end(Ending.EXITED, reason, fix)
            except LoginLost as lost:
                self._end(Ending.LOGIN_LOST, str(lost))
        if self._verdict is not None:
            return self._verdict
        return Status(State.RUNNING) if self._process else Status(State.QUEUED, self._stage)

    def output(self) -> str:
        return self._login_output if self._process is None else self._process.output()

    def is_cut_off(self) -> bool:
        shell = self._shell
        return shell is not None and shell.is_cut_off()

    def cancel(self) -> None:
        self.status()
        self._end(Ending.CANCELLED, "cancelled")
        with self._lock:
            shell, self._shell = self._shell, None
        if shell is not None:
            if self._process is not None:
                self._process.stop()
            shell.close()  # A start that waits for the login to come back ends with it.

    def _end(self, ending: Ending, reason: str, fix: str = "") -> None:
        self._verdict = self._verdict or Status(State.ENDED, reason, ending, fix)

    def _start(self, request: Request, env: dict[str, str]) -> None:
        manager = self._manager
        try:
            shell = shell_for(manager, self.job_id, lease=request.lease, notify=request.notify)
            manager._unreachable.discard(self.host)
            with self._lock:
                if self._verdict is not None:
                    shell.close()
                    return
                self._shell = shell
            if manager.packages:
                self._stage = f"building the environment on {self.host}"
            manager = with_environment(manager, shell, request.notify, lambda: self._verdict is None)
            args = [*request.args, shell.address(request, loopback=True)]
            argv, script = script_command(worker_script(manager, args, env=env, remote=True))
            self._process = shell.start(argv, stdin=request.secret, env=script)
            if self._shell is None:  # Cancelled meanwhile.
                self._process.stop()
        except LoginFailed as failure:
            manager._unreachable.add(self.host)
            self._login_output = failure.detail
            self._end(Ending.NEVER_STARTS, failure.reason, failure.fix)
        except Exception as error:  # Nobody waits on this thread, so the status must tell.
            self._end(Ending.NEVER_STARTS, str(error) if isinstance(error, ManagerError) else repr(error))
