"""Several workers to a GPU. Slurm gives out whole GPUs, so each task gets one, and starts its workers itself."""

import socket
from dataclasses import replace

from managers.launch import Launch, Status


def task_lines(workers: int, per_task: int) -> str:
    """They follow those that give a task its own slot and rank. The last task takes the workers that are left."""
    return f"""\
_w_left=$(({workers} - (WORKERS_SLOT + ${{WORKERS_ARRAY_INDEX:-0}}) * {per_task}))
export WORKERS_COUNT=$((_w_left < {per_task} ? _w_left : {per_task}))
export WORKERS_SLOT=$((WORKERS_SLOT * {per_task})) WORKERS_LOCAL_RANK=$((WORKERS_LOCAL_RANK * {per_task}))"""


class SharedTasks(Launch):
    """A launch of tasks, counted in workers."""

    def __init__(self, tasks: Launch, count: int, per_task: int) -> None:
        self.job_id, self.count, self.command = tasks.job_id, count, tasks.command
        self._tasks, self._per_task = tasks, per_task

    def status(self) -> Status:
        status = self._tasks.status()
        slots = (slot for slot in range(self.count or 0) if slot // self._per_task in status.exited)
        return replace(status, exited=frozenset(slots))

    def output(self) -> str:
        return self._tasks.output()

    def cancel(self) -> None:
        self._tasks.cancel()

    def expect_change(self) -> None:
        self._tasks.expect_change()

    def is_cut_off(self) -> bool:
        return self._tasks.is_cut_off()

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return self._tasks.dial(host, port, timeout)
