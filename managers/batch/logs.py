"""Where jobs print, and how that is read back through a shell."""

import os
import secrets
from collections.abc import Sequence
from shlex import quote

from managers.batch.job import Job
from managers.launch import ManagerError, Request
from managers.private import cache_folder
from managers.shell import Shell

TAIL_BYTES = 1 << 17
"""Room for several hundred workers of one job to announce themselves."""
_NODE_FOLDER = "/tmp/hpc-workers-$(id -u)"


def redirect_output(job: Job) -> str:
    """Shell lines that open the job's log.

    A scheduler that cannot open a log kills the job without a word, so the script does it, and has a way out.
    Nobody else sees the logs that are left on the node that way, so the script also removes those a month old.
    """
    return f"""\
_w_log={quote(job.log_stem)}.$WORKERS_ARRAY_INDEX.log
if ! (: >>"$_w_log") 2>/dev/null; then
    _w_log={_NODE_FOLDER}; mkdir -m 700 "$_w_log" 2>/dev/null
    find "$_w_log" -maxdepth 1 -name '*.log' -user "$(id -u)" -mtime +30 -delete 2>/dev/null
    [ -O "$_w_log" -a ! -L "$_w_log" ] && _w_log=$_w_log/{job.name}.$WORKERS_ARRAY_INDEX.log || _w_log=/dev/null
fi
{"" if job.append else ': >"$_w_log"; '}exec >>"$_w_log" 2>&1"""


def count_runs(job: Job) -> str:
    """A shell expression for how often this job has run before."""
    runs = f'{quote(job.log_stem)}."$WORKERS_JOB".runs'
    return f"$({{ echo >>{runs} && expr $(wc -l <{runs}) - 1; }} 2>/dev/null | grep . || echo 0)" if job.append else "0"


def node_log(job: Job, index: int) -> str:
    """Where the log is on a node that could not write the proper one, as a shell word."""
    return f"{_NODE_FOLDER}/{job.name}.{index}.log"


def tail_on_node(job: Job, index: int) -> str:
    """A command that prints the end of the log on the job's node, wherever it is."""
    return f"cat {quote(job.log_path(index))} {node_log(job, index)} 2>/dev/null | tail -c {TAIL_BYTES}"


class LogFolder:
    """The logs of one request for workers: in the user's `log_dir`, or in a folder that goes when the workers do.

    Methods raise ManagerError when the machine cannot be reached.
    """

    def __init__(self, shell: Shell, request: Request) -> None:
        self._shell = shell
        self._release_guard = None
        if request.log_dir and shell.host is None:
            self.folder = os.path.abspath(request.log_dir)
        else:
            self.folder = f"{cache_folder(shell)}/logs/{request.name}"
            self._release_guard = shell.guard(["rm", "-rf", self.folder])
        self.stem = f"{self.folder}/{request.name}"
        shell.run(["mkdir", "-p", "-m", "700", self.folder])

    def read(self, paths: Sequence[str]) -> dict[str, str]:
        """The end of each file that exists, all with one command."""
        mark = secrets.token_hex(8)
        show = [
            f"[ -r {quote(path)} ] && printf {mark}{number}: && tail -c {TAIL_BYTES} {quote(path)}"
            for number, path in enumerate(paths)
        ]
        done = self._shell.run(["sh"], stdin="\n".join([*show, ""]))
        parts = (part.partition(":") for part in done.stdout.split(mark)[1:])
        return {paths[int(number)]: text for number, _, text in parts}

    def close(self) -> None:
        if self._release_guard:
            try:
                self._shell.run(["rm", "-rf", self.folder])
            except ManagerError:
                return  # the guard does it on the far side
            self._release_guard()
