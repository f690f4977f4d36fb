"""The exceptions that users meet."""

import pickle
import re

_NO_THREAD = "can't start new thread|pthread_create failed"
_NO_PROCESS = r"(\[Errno (11|35)\]|fork:( retry:)?) Resource temporarily unavailable"
_STARTING = r"fork[(:]|in _fork|posix_spawn|_execute_child|Could not start|supervisor failed"
"""Signs that a process was being started. A taken lock or an empty socket gives the same error as a fork that fails."""
PROCESS_LIMIT_ADVICE = (
    "Likely cause: the limit on processes and threads (`ulimit -u`, or a control group's pids.max) is reached there."
    " It counts all of your threads on that machine, about seven for each worker. Raise it, or run fewer workers there."
)


def tells_of_process_limit(text: str) -> bool:
    """Whether an error's text, or a process's output, shows that a thread or a process could not start."""
    has_failed = re.search(_NO_THREAD, text) or (re.search(_NO_PROCESS, text) and re.search(_STARTING, text))
    return bool(has_failed) and PROCESS_LIMIT_ADVICE not in text


class WorkersError(Exception):
    """The base of every error that this library raises about workers and calls."""

    def __str__(self) -> str:
        text = super().__str__()  # it may quote any process of any host
        return f"{text}\n{PROCESS_LIMIT_ADVICE}" if tells_of_process_limit(text) else text


class LaunchError(WorkersError):
    """Workers could not be started. The text says what ran, how it ended, what it printed and the likely fix."""


class CallTimeout(WorkersError):
    """A call ran past its `timeout` and was stopped. Not a TimeoutError, which means "still waiting"."""


class WorkerLost(WorkersError):
    """The worker, or its runner, ended before the call did. The text names worker, host, job, cause and last output."""


class StaleResults(WorkersError):
    """Stored results are out of date, and `stale=` does not let them be computed again. The text gives the choices."""


class RemoteError(WorkersError):
    """Stands for a remote exception that cannot be rebuilt, or that would be misread if raised here as itself."""

    def __init__(self, type_name: str, text: str, traceback: str) -> None:
        super().__init__(type_name, text, traceback)
        self.type_name = type_name
        self.text = text
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type_name}: {self.text}" if self.text else self.type_name


class Requeue(BaseException):
    """Raise it in a call to have the call run again, from its last checkpoint, on a worker that has time left.

    Like KeyboardInterrupt it passes through `except Exception`.
    """


class ChannelClosed(WorkersError):
    """Raised by `put` on a closed channel, and by `take` or `peek` on one that is closed and empty."""


class PayloadError(WorkersError, pickle.PicklingError):
    """A function, an argument or a result could not be pickled or unpickled."""


class RemoteTraceback(Exception):
    """The `__cause__` of a remote exception: its traceback, as text."""
