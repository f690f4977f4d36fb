"""The exceptions that users meet."""

import pickle


class WorkersError(Exception):
    """The base of every error that this library raises about workers and calls."""


class LaunchError(WorkersError):
    """Workers could not be started. The text says what ran, how it ended, what it printed and the likely fix."""


class CallTimeout(WorkersError):
    """A call ran past its `timeout` and was stopped. Not a TimeoutError, which means "still waiting"."""


class WorkerLost(WorkersError):
    """The worker, or its runner, ended before the call did. The text names worker, host, job, cause and last output."""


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
    """`put` on a closed channel, or `take` or `peek` on one that is closed and empty."""


class PayloadError(WorkersError, pickle.PicklingError):
    """A function, an argument or a result could not be pickled or unpickled."""


class RemoteTraceback(Exception):
    """The `__cause__` of a remote exception: its traceback, as text."""
