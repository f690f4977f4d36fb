"""The one place that chooses between operating systems. Both packages have the same modules, with the same names.

- capture: a runner's output, as the supervisor reads it and as the runner waits for that.
- family: the processes that a runner starts.
- gauges: the CPU time and memory that a worker uses, and dumps of a runner's stack.
- inside: what a runner does with the descriptors that it was given.
- process: a runner as its supervisor sees it.
- siblings: several workers from one command.
- signals: interrupts in a runner, and warnings in a supervisor.
"""

import sys

if sys.platform == "win32":
    from workers.worker.windows import capture, family, gauges, inside, process, siblings, signals
else:
    from workers.worker.posix import capture, family, gauges, inside, process, siblings, signals

__all__ = ["capture", "family", "gauges", "inside", "process", "siblings", "signals"]
