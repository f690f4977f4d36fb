"""bsub, bjobs, bkill and brequeue, as the manual of LSF 10.1 describes them."""

import json
import re
import signal

from tests.support.standins.engine import Engine, Refusal, read_flags

_USAGE = "illegal option -- {}"
_PENDING = {
    "held": "Job was suspended by the user while pending;",
    "too big": "There are no suitable hosts for the job;",
    "dependency failed": "Dependency condition invalid or never satisfied;",
}
_EXITED = {
    "deleted": "TERM_OWNER: job killed by owner",
    "time": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
}


class LSF(Engine):
    signals, time_signal = (signal.SIGINT, signal.SIGTERM), signal.SIGUSR2
    minute = 60
    """Seconds. A test may shorten it."""
    away = Refusal(255, "LSF is down. Please wait ...")

    def do_bsub(self, args, script):
        flags, _ = read_flags(args, "-J -o -q -P -n -R -M -gpu -W -w", "-H -r -rn", _USAGE)
        last = {name: values[-1] for name, values in flags.items()}
        if re.search("^#BSUB -x", script, re.MULTILINE):
            raise Refusal(255, "A line in the middle of the script was read as a directive. Job not submitted.")
        if last.get("-q", "normal") != "normal":
            raise Refusal(255, f"{last['-q']}: No such queue. Job not submitted.")
        name, size, cap = re.fullmatch(r"([^[]+)(?:\[1-(\d+)\](?:%(\d+))?)?", last["-J"]).groups()
        after = []
        for condition in filter(None, last.get("-w", "").split(" && ")):
            kind, id = re.fullmatch(r"(done|ended)\((.+)\)", condition).groups()
            if not self.named(id):
                raise Refusal(255, f"{id}: No matching job found. Job not submitted.")
            after += [(task, kind == "done") for task in self.named(id)]
        number = self.add(
            range(1, int(size) + 1) if size else [None],
            lambda number, index: {"LSB_JOBID": str(number), "LSB_JOBINDEX": str(index or 0)},
            int(last.get("-n", 1)),
            "held" if "-H" in flags else None,
            name=name,
            script=script,
            flags=flags,
            cap=cap and int(cap),
            after=after,
            limit=int(last.get("-W", 0)) * self.minute,
        )
        said = "" if "BSUB_QUIET" in self.callers_env else f"Job <{number}> is submitted to default queue <normal>.\n"
        out, err = ("", said) if "BSUB_STDERR" in self.callers_env else (said, "")
        return 0, f"Project <77> is charged.\n{out}", err

    def do_bjobs(self, args, _):
        flags, ids = read_flags(args, "-o", "-a -json", _USAGE)
        tasks = [task for id in ids for task in self.named(id)] if ids else self.tasks
        fields = flags["-o"][0].upper().split()
        records = [{name: self._record(task)[name] for name in fields} for task in tasks]
        records += [{"JOBID": id, "ERROR": f"Job <{id}> is not found"} for id in ids if not self.named(id)]
        if not records:
            raise Refusal(255, "No job found")
        return 0, json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2), ""

    def do_bkill(self, args, _):
        flags, ids = read_flags(args, "-J", "", _USAGE)
        if "-J" in flags:
            matching = [task.id for task in self.tasks if [task.name] == flags["-J"] and task.state != "ended"]
            ids = matching if ids == ["0"] else matching[-1:]
        live = [id for id in ids if set(self.queue()) & {task.id for task in self.named(id)}]
        for id in live:
            self.delete(id)
        err = "".join(f"Job <{id}>: Job has already finished\n" for id in ids if id not in live)
        err = err if ids else "No matching job found\n"
        return 255 if err else 0, "".join(f"Job <{id}> is being terminated\n" for id in live), err

    def do_brequeue(self, ids, _):
        self.requeue(*ids)
        return 0, f"Job <{ids[0]}> is being requeued\n", ""

    def _record(self, task):
        failed = task.state == "ended" and bool(task.code or task.stopped)
        states = {"queued": "PSUSP" if task.stuck == "held" else "PEND", "running": "RUN", "ended": "DONE"}
        waiting = "Job dependency condition not satisfied;" if task.blocked else "Job slot limit reached: 1 host;"
        return {
            "JOBID": str(task.number),
            "JOBINDEX": str(task.index or 0),
            "STAT": "EXIT" if failed else states[task.state],
            "JOB_NAME": task.name if task.index is None else f"{task.name}[{task.index}]",
            "EXEC_HOST": "2*node1" if task.runs and task.state != "queued" else "",
            "EXIT_CODE": str(128 - task.code if task.code < 0 else task.code) if task.code else "",
            "EXIT_REASON": _EXITED.get(task.stopped, "") if failed else "",
            "PEND_REASON": _PENDING.get(task.stuck, waiting) if task.state == "queued" else "",
        }
