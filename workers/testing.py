"""What every manager must do, as tests that a site can run on its own. docs/sites.md shows how."""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from managers import ClusterManager, Launch, Request, State
from managers.batch import BatchManager
from workers.api.calls import remote_call, remote_call_fetch
from workers.api.cluster import Cluster
from workers.api.launching import add_workers, remove_workers
from workers.api.maps import pmap
from workers.errors import LaunchError, WorkerLost

__all__ = ["ManagerContract"]

_TEXT = "a b 'c' \"d\" $HOME $(id) `id` 100% * \\ é\n#$ -x\n#PBS -x\n#BSUB -x\n"


class ManagerContract:
    """Subclass this in a pytest file, under a name that starts with `Test`, and write `make`.

    Each test starts up to two real workers, and ends by checking that nothing of theirs is left.
    """

    patience = 120.0
    """Seconds to allow for each wait, a queue included."""

    def make(self, n: int, **options: Any) -> ClusterManager:
        """A manager for `n` workers, with these options of `ClusterManager` on top of any that the site needs."""
        raise NotImplementedError("write make(self, n, **options), which returns the manager to test")

    def leftovers(self, manager: ClusterManager, name: str) -> Sequence[object]:
        """What still runs or waits for the request of that name. By default, a `BatchManager`'s jobs.

        Processes on this machine are looked for in any case, where there is a /proc.
        """
        if not isinstance(manager, BatchManager):
            return []
        with manager.connect() as scheduler:
            return [job.id for job in scheduler.find(name) if job.status.state is not State.ENDED]

    def test_workers_join_work_and_leave(self) -> None:
        with self._trial(2, env={"CONTRACT_TEXT": _TEXT}) as trial:
            first, second = add_workers(trial.manager, timeout=self.patience)
            assert pmap(abs, range(-20, 0)) == list(range(20, 0, -1)), "a map gave wrong results"
            text = remote_call_fetch(os.getenv, first, "CONTRACT_TEXT")
            assert text == _TEXT, f"a value in env= arrived as {text!r}"
            remove_workers(first)
            assert remote_call_fetch(abs, second, -1) == 1, "removing one worker broke another"

    def test_a_killed_worker_is_reported_and_the_other_carries_on(self) -> None:
        with self._trial(2) as trial:
            first, second = add_workers(trial.manager, timeout=self.patience)
            supervisor = remote_call_fetch(os.getppid, first)
            remote_call(os.kill, first, supervisor, getattr(signal, "SIGKILL", signal.SIGTERM))
            error = remote_call(time.sleep, first, self.patience).exception(self.patience)
            assert isinstance(error, WorkerLost), f"a call on a killed worker gave {error!r}"
            assert remote_call_fetch(abs, second, -1) == 1, "losing one worker broke another"

    def test_a_failed_start_is_explained_with_its_output(self) -> None:
        # The words appear only in what is printed, so a manager that merely quotes the command does not pass.
        self._expect_failure("no licence left", setup=["printf 'no %s left\\n' licence >&2", "false"])

    def test_a_missing_interpreter_is_named(self) -> None:
        self._expect_failure("/no/such/python", python="/no/such/python")

    def test_cancelling_ends_workers_that_have_not_joined(self) -> None:
        with self._trial(2, setup=["sleep 600"]) as trial:
            group = add_workers(trial.manager, min_workers=0)
            self._await(lambda: [] if trial.count(State.RUNNING) else ["no launch is RUNNING"])
            group.close()
            self._await_the_end(trial)

    def _expect_failure(self, words: str, **options: Any) -> None:
        with self._trial(1, **options) as trial:
            try:
                add_workers(trial.manager, timeout=self.patience)
            except LaunchError as error:
                assert words in str(error), f"the error does not say {words!r}:\n{error}"
                assert not any(request.secret[-60:] in str(error) for request in trial.requests), "it shows the secret"
            else:
                raise AssertionError(f"workers joined in spite of {options}")
            self._await_the_end(trial)

    @contextlib.contextmanager
    def _trial(self, n: int, **options: Any) -> Iterator["_Trial"]:
        mark = secrets.token_hex(8)
        trial = _Trial(self.make(n, **options | {"env": {**options.get("env", {}), "CONTRACT_MARK": mark}}), mark)
        with Cluster():
            yield trial
        self._await_the_end(trial)
        for launch in trial.launches:
            launch.cancel()  # once more must do no harm

    def _await_the_end(self, trial: "_Trial") -> None:
        def left() -> list[str]:
            jobs = [job for request in trial.requests for job in self.leftovers(trial.manager, request.name)]
            return [
                *["a launch has not ENDED"] * (trial.count(State.ENDED) < len(trial.launches)),
                *(f"{job} is left" for job in jobs),
                *(f"process {pid} is left" for pid in trial.processes()),
            ]

        self._await(left)

    def _await(self, complaints: Callable[[], list[str]]) -> None:
        deadline, pause = time.monotonic() + self.patience, 0.05
        while found := complaints():
            assert time.monotonic() < deadline, f"after {self.patience:g} s: {', '.join(found)}"
            time.sleep(pause := min(1.3 * pause, 5))


class _Trial:
    """A manager, and all that it is asked to launch."""

    def __init__(self, manager: ClusterManager, mark: str) -> None:
        self.manager, self._mark = manager, mark.encode()
        self.requests: list[Request] = []
        self.launches: list[Launch] = []
        launch = manager.launch

        def recording(request: Request) -> Sequence[Launch]:
            self.requests.append(request)
            launches = launch(request)
            self.launches += launches
            return launches

        manager.launch = recording  # type: ignore[method-assign]

    def count(self, state: State) -> int:
        return sum(launch.status().state is state for launch in self.launches)

    def processes(self) -> Iterator[str]:
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark in (path / "environ").read_bytes():
                    yield path.name
