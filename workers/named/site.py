"""The machine on which named clusters live, here or behind SSH: finding a cluster's coordinator, or starting one."""

import hashlib
import json
import pkgutil
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed
from itertools import zip_longest
from typing import Any, NamedTuple

from managers import certificates
from managers.base import ClusterManager, PathLike
from managers.launch import ManagerError
from managers.packages.wanted import Packages, Wanted, gather, sources_in
from managers.remote.bootstrap import any_python
from managers.script import script_command, worker_script
from managers.shell import Completed, Shell, open_shell
from workers import cluster_folder
from workers.coordinator import bootstrap
from workers.errors import WorkersError
from workers.named.server import start
from workers.net.addresses import Endpoint, describe_failure, parse_address
from workers.net.blocking import BlockingStream
from workers.observe.notices import notify, notify_once
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, Versions
from workers.threads import in_background

DEFAULT_LEASE = 3600.0
_CONNECT_SECONDS, _HANDSHAKE_SECONDS = 3.0, 20.0
_LONGEST_COMMAND = 600.0
_QUIET_FOR = 2.0
_TIME_TO_DIE = 2.0
"""Seconds to keep dialling a coordinator that may be dying. A killed process closes its sockets before its lock."""
_RUN_INPUT = ("-c", "import sys;exec(sys.stdin.readline())")
_COORDINATOR = """
os.environ["WORKERS_PATIENCE"] = ""  # it has no script to watch
{find_library}
from workers.named.server.start import main
del os.environ["WORKERS_PATIENCE"]
main(*{arguments!r})
"""


class SiteLogin(NamedTuple):
    via: str | None = None
    ssh_config: PathLike | None = None
    ssh_command: str | Sequence[str] | None = None
    python: str | None = None
    setup: Sequence[str] = ()
    packages: Wanted | None = None


class Unreachable(WorkersError):
    pass


class Site:
    """The machine on which named clusters live. Its methods block, and raise WorkersError."""

    def __init__(self, login: SiteLogin, lease: float = 0) -> None:
        """A login that breaks is made again within `lease` seconds."""
        if login.via is None and sys.platform == "win32":
            raise WorkersError("A named cluster cannot live on Windows. Reach one on another machine, with via.")
        self.login, self.place = login, f" on {login.via}" if login.via else ""
        self._shell, self._lease = _open_shell(login, lease), lease

    def hold_on_for(self, lease: float) -> None:
        if lease != self._lease:
            earlier, self._shell, self._lease = self._shell, _open_shell(self.login, lease), lease  # on the same login
            earlier.close()

    def close(self) -> None:
        self._shell.close()

    def call(self, verb: str, *arguments: object) -> Any:
        """Run a function of `workers.cluster_folder` on that machine."""
        if self.login.via is None:
            try:
                return getattr(cluster_folder, verb)(*arguments)
            except (cluster_folder.FolderError, OSError) as error:
                raise WorkersError(str(error)) from None

        source = (pkgutil.get_data("workers", "cluster_folder.py") or b"").decode()
        return self._run(any_python(self.login.python), f"{source}\nanswer({verb!r}, {json.dumps(arguments)!r})\n")

    def connect(self, name: str, lease: float | None) -> BlockingStream:
        """Connect to the cluster's coordinator, which is started if there is none."""
        began, claim = time.monotonic(), self.call("look", name)
        self.check_packages(claim, self.login)
        first_dialled: dict[int, float] = {}
        while True:
            if claim["is_alive"] is False:
                self._start(name, lease)
            elif claim["state"] == cluster_folder.SERVING:
                give_up_at = first_dialled.setdefault(claim["generation"], time.monotonic()) + _TIME_TO_DIE
                try:
                    return self.dial(claim)
                except Unreachable:
                    if (now := self._examine(claim))["is_alive"] and _is_same(now, claim):
                        if time.monotonic() > give_up_at:
                            raise
                        time.sleep(0.1)
                    claim = now
                    continue
            else:
                if time.monotonic() > began + _QUIET_FOR:
                    notify_once((name, began), f"waiting for the cluster {name!r}, which is {claim['state']}.")
                time.sleep(0.1)
                if not (claim := self.call("examine", name))["is_alive"]:
                    continue
            claim = self.call("look", name)

    def check_packages(self, claim: dict[str, Any], login: SiteLogin) -> None:
        """Refuse a cluster whose workers would run with other packages than the login names."""
        has_workers_waiting = claim.get("workers") and time.time() < claim["pulse"] + claim["lease"]
        is_in_use = claim.get("state") in (cluster_folder.STARTING, cluster_folder.SERVING) and (
            claim["is_alive"] is not False or has_workers_waiting
        )
        if login.packages is None or "packages" not in claim or not is_in_use:
            return
        if all(own == theirs for own, theirs in zip_longest(self._identify_packages(login), claim["packages"])):
            return
        name, via = claim["name"], f" --via {login.via}" if login.via else ""
        raise WorkersError(
            f"The cluster {name!r} was started {'with other' if claim['packages'] else 'without'} packages, which its"
            " workers would go on using. To join it as it is, leave packages= out. To use the new ones, end it first"
            f" with `workers stop {name}{via}`, which keeps its results."
        )

    def built_python(self, manager: ClusterManager) -> str:
        """The interpreter of the manager's environment there, which is built if it is missing."""
        from managers.environments import with_environment

        try:
            return with_environment(manager, self._shell, notify, lambda: True).python or ""
        except ManagerError as error:
            raise WorkersError(str(error)) from None

    def _identify_packages(self, login: SiteLogin) -> Iterator[str]:
        """A digest of what is asked for, then the environment if a branch or a URL may now hold something else."""
        if login.packages is not None:
            packages = gather(login.packages)
            yield hashlib.sha256(json.dumps(packages).encode()).hexdigest()
            if has_changing_sources(packages):
                yield self.built_python(_like_a_worker(login))

    def dial(self, claim: dict[str, Any]) -> BlockingStream:
        """Connect to the claim's coordinator. Raises Unreachable, or WorkersError if it is of another version."""
        name, theirs, ours = claim["name"], Versions(*claim["versions"]), Versions.here()
        if theirs != ours:
            if not self._examine(claim)["is_alive"]:
                raise Unreachable(f"The coordinator of {name!r} has died.")
            via = f" --via {self.login.via}" if self.login.via else ""
            raise WorkersError(
                f"The cluster {name!r} runs hpc-workers {theirs.library} on Python {theirs.python}, and this is"
                f" {ours.library} on Python {ours.python}. Use the same, or end it with `workers stop {name}{via}`."
            )
        start.require_threads(start.FOR_A_SCRIPT, "Connecting to a named cluster")
        failures = []
        for endpoint, attempt in self._attempts(claim):
            try:
                return attempt.result()
            except (OSError, ProtocolError, Refused) as error:
                failures.append(f"{endpoint} ({describe_failure(error)})")
        hint = "Is it suspended?" if claim["is_here"] else f"Reach it with via={claim['host']!r}."
        raise Unreachable(
            f"The coordinator of {name!r}, process {claim['pid']} on {claim['host']}, does not answer at"
            f" {', '.join(failures) or 'any address'}. {hint}"
        )

    def _attempts(self, claim: dict[str, Any]) -> Iterator[tuple[Endpoint, "Future[BlockingStream]"]]:
        """Dial all the coordinator's addresses at once, and give the attempts as they end. Unused ones are closed."""

        def attempt(endpoint: Endpoint, outcome: "Future[BlockingStream]") -> None:
            sock: socket.socket | None = None
            try:
                sock = self._shell.dial(*endpoint, _CONNECT_SECONDS)
                sock.settimeout(_HANDSHAKE_SECONDS)
                (stream := BlockingStream(sock)).greet(claim["secret"], secure=not claim["is_here"])
                outcome.set_result(stream)
            except Exception as error:
                if sock is not None:
                    sock.close()
                outcome.set_exception(error)

        endpoints = parse_address(claim["address"])  # with loopback, since a laptop's name changes with its network
        left = {
            Future[BlockingStream](): one
            for one in ([Endpoint("127.0.0.1", claim["ports"][1])] if claim["is_here"] else endpoints)
        }
        for outcome, endpoint in left.items():
            in_background(attempt, endpoint, outcome)
        try:
            for outcome in as_completed(list(left)):
                yield left.pop(outcome), outcome
        finally:
            for outcome in left:
                outcome.add_done_callback(_close_unneeded)

    def _examine(self, claim: dict[str, Any]) -> Any:
        if claim["is_alive"] is None:
            notify(f"the coordinator of {claim['name']!r} was on {claim['host']}. Looking whether it still lives...")
        return self.call("examine", claim["name"])

    def _start(self, name: str, lease: float | None) -> None:
        login = self.login
        if login.via is None:
            start.require_threads(start.FOR_A_SCRIPT + start.FOR_A_COORDINATOR, "Starting a named cluster")
        arguments = name, lease, DEFAULT_LEASE, certificates.make(), list(self._identify_packages(login))
        is_this_python = login.via is None and login.python is login.packages is None and not login.setup
        program = bootstrap.with_library(_COORDINATOR, is_this_python=is_this_python, whole=True, arguments=arguments)
        if is_this_python:
            self._run([sys.executable, *_RUN_INPUT], program)
        else:
            like_a_worker = _like_a_worker(login)
            like_a_worker.python = self.built_python(like_a_worker) or None
            argv, env = script_command(worker_script(like_a_worker, _RUN_INPUT, remote=login.via is not None))
            self._run(argv, program, env)

    def _run(self, argv: Sequence[str], program: str, env: dict[str, str] | None = None) -> Any:
        try:
            done = self._shell.run(argv, stdin=program, env=env, timeout=_LONGEST_COMMAND)
        except ManagerError as error:
            raise WorkersError(str(error)) from None
        if "error" in (answer := _answer_in(done)):
            raise WorkersError(f"The cluster{self.place} cannot be used. {answer['error']}")
        return answer["value"]


def has_changing_sources(packages: Packages | None) -> bool:
    """Whether the same request may give another environment later."""
    return packages is not None and packages.kind == "requirements" and bool(sources_in(packages.files))


def _like_a_worker(login: SiteLogin) -> ClusterManager:
    from managers.ssh import SSHManager

    return SSHManager(["host"], python=login.python, setup=login.setup, packages=login.packages)


def _open_shell(login: SiteLogin, lease: float) -> Shell:
    if login.via is None:
        return open_shell()
    from managers.remote.login import User  # only now, since SSH takes a while to import
    from managers.remote.shell import RemoteShell

    # Once the cluster has ended, the relay of a script that was killed has no reason to wait for it.
    user = User(lease, notify, None, is_for_connections=True)
    try:
        return RemoteShell(login.via, login.ssh_config, login.ssh_command, login.python, login.setup, user)
    except ManagerError as error:
        raise WorkersError(str(error)) from None


def _close_unneeded(attempt: "Future[BlockingStream]") -> None:
    if attempt.exception() is None:
        attempt.result().close()


def _answer_in(done: Completed) -> Any:
    last_line = done.stdout.strip().rpartition("\n")[2]
    if done.code == 0 and last_line.startswith("{"):
        return json.loads(last_line)
    version = "{}.{}".format(*sys.version_info)
    advice = f"Its coordinator needs a Python {version}. Name one with python= or setup=, or build one with packages=."
    return {"error": f"{advice}\n{(done.stdout + done.stderr).strip()}"}


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return (one["generation"], one["state"]) == (other["generation"], other["state"])
