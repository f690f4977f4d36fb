"""A child that a call forks can be ended by a signal, as the child of a script can."""

import os
import signal
import sys
import threading
from collections.abc import Collection


def default_signals_in_children(numbers: Collection[signal.Signals]) -> None:
    """This process catches them. They are blocked around a fork, as Python forgets one that reaches a new child.

    `multiprocessing.Pool` would then wait for ever for a process that it terminated before that had first run.
    """
    if sys.platform == "win32":
        return
    forking = threading.local()

    def block() -> None:
        forking.blocked = numbers  # in case an interrupt is raised in the next line
        forking.blocked = set(numbers) - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, forking.blocked)

    def restore_defaults() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)
