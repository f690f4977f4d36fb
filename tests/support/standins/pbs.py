"""qsub, qstat, qselect and qdel, as OpenPBS 23.06 answered, and as Torque's manual and source describe them."""

import itertools
import re

from tests.support.standins.engine import Engine, Refusal, read_flags

SERVER = "head.example"
_USAGE = "invalid option -- '{}'"


class PBSPro(Engine):
    array_flag, index_variable = "-J", "PBS_ARRAY_INDEX"
    of_a_job, of_a_host = ("walltime", "select", "place"), ("nodes", "ncpus", "ngpus", "mem", "jobfs")
    resources = None
    """Of the last job that it took."""
    waits = "afterok|afterany"
    history = True
    signalled = 128
    """What is added to a signal's number. PBS sees the login shell that runs the script, and not the script."""
    away = Refusal(162, f"Connection refused\ncannot connect to server {SERVER} (errno=15010)")

    def do_qsub(self, args, script):
        flags, _ = read_flags(args, f"-N -S -o -j -q -A -l -m -r -W {self.array_flag}", "-h -V", _USAGE)
        last = {name: values[-1] for name, values in flags.items()}
        if last.get("-q", "workq") != "workq":
            raise Refusal(170, "qsub: Unknown queue")
        asked = self.resources = self._resources(flags, script)
        cpus = re.search(r"\b(?:ncpus|ppn)=(\d+)", " ".join(f"{name}={value}" for name, value in asked.items()))
        limit = sum(int(part) * 60**n for n, part in enumerate(reversed(asked.get("walltime", "0").split(":"))))
        indices, cap = self._range(last)
        after = self._dependencies(last.get("-W", ""))
        number = self.add(
            indices,
            self._environment,
            int(cpus[1]) if cpus else 1,
            "dependency failed" if after is None else "held" if "-h" in flags else None,
            name=last["-N"],
            script=script,
            flags=flags,
            limit=limit,
            cap=cap,
            after=after or [],
        )
        return 0, f"{number}{'' if indices == [None] else '[]'}.{SERVER}\n", ""

    def do_qstat(self, args, _):
        if args == ["--version"]:
            return 0, "pbs_version = 23.06.06\n", ""
        flags, ids = read_flags(args, "", "-f -t -x", _USAGE)
        if "-x" in flags and not self.history:
            return 0, "", "".join(f"qstat: PBS is not configured to maintain job history {id}.{SERVER}\n" for id in ids)
        code, out, err = 0, "", ""
        for id in ids:
            tasks = self.named(id)
            over = all(task.state == "ended" for task in tasks)
            if not tasks or (over and not self.history):
                code, err = 153, f"{err}qstat: Unknown Job Id {id}.{SERVER}\n"
            elif over and "-x" not in flags:
                code, err = (
                    35,
                    f"{err}qstat: {id} Job has finished, use -x or -H to obtain historical job information\n",
                )
            else:
                if tasks[0].index is not None:
                    out += _block(
                        f"{tasks[0].number}[]", {"Job_Name": tasks[0].name, "job_state": "F" if over else "B"}
                    )
                out += "".join(_block(task.id, self._listed(task)) for task in tasks)
        return code, out, err

    def do_qselect(self, args, _):
        flags, _ = read_flags(args, "-u -N", "", _USAGE)
        live = (task for task in self.tasks if task.state != "ended" and flags.get("-N", [task.name]) == [task.name])
        return 0, "".join(sorted({re.sub(r"\[\d+", "[", f"{task.id}.{SERVER}\n") for task in live})), ""

    def do_qdel(self, ids, _):
        if any("[" in id and id.partition("[")[0] != then.partition("[")[0] for id, then in itertools.pairwise(ids)):
            raise Refusal(134, "double free or corruption (fasttop)")
        code, err = 0, ""
        for id in ids:
            if all(task.state == "ended" for task in self.named(id)):
                if any(task.state != "ended" for task in self.named(id.partition("[")[0])):
                    code, why = 55, "Request invalid for finished array subjob"
                else:
                    code, why = (35, "Job has finished") if self.history and self.named(id) else (153, "Unknown Job Id")
                err += f"qdel: {why} {id}.{SERVER}\n"
            self.delete(id)
        return code, "", err

    def _resources(self, flags, script):
        """The command line's beat the script's."""
        lists = [*re.findall(r"^#PBS -l (\S+)", script, re.MULTILINE), *flags.get("-l", ())]
        asked = dict(item.partition("=")[::2] for text in lists for item in text.split(","))
        for name in asked:
            if name not in (*self.of_a_job, *self.of_a_host):
                raise Refusal(187, f"qsub: Unknown resource Resource_List.{name}")
            if name in self.of_a_host and asked.keys() & {"select", "place"}:
                clash = f'"-lresource=" cannot be used with "select" or "place", resource is: {name}'
                if name == "nodes":
                    raise Refusal(6, "qsub: Cannot be used with select or place: nodes")
                raise Refusal(5, f"qsub: {clash}")
        if "place" in asked and "select" not in asked:
            raise Refusal(7, 'qsub: Cannot have "place" without "select"')
        return asked

    def _listed(self, task):
        """A subjob that has ended and has no record is made up from its array, whose exit status is a summary."""
        job = self._attributes(task)
        if task.state == "running" and task.stopped == "requeue":
            job |= {"job_state": "E", "substate": 63, "Exit_status": -11}
        elif task.runs and task.stopped == "deleted":
            comment = "Job run at Mon Jan 04 at 10:18 on (node1:ncpus=1) and terminated by ada@head.example"
            job |= {"comment": comment, **({"substate": 42} if task.state == "running" else {"Exit_status": 271})}
        if job["job_state"] != "X" or (self.history and task.runs):
            return job
        code = job["Exit_status"] or 0
        summary = {"Exit_status": 2 if code < 0 else min(code, 1), "substate": 70, "comment": "Subjob finished"}
        return {"Job_Name": task.name, "job_state": "X", **summary}

    def _range(self, last):
        if self.array_flag not in last:
            return [None], None
        first, end, cap = re.fullmatch(r"(\d+)-(\d+)(?:%(\d+))?", last[self.array_flag]).groups()
        if self.array_flag == "-J" and (first == end or last.get("-r") == "n"):
            raise Refusal(2, "qsub: illegal -J value, or a non-rerunable array")
        return list(range(int(first), int(end) + 1)), cap and int(cap)

    def _dependencies(self, text):
        """None if OpenPBS does not know one of the jobs. It then takes the new job all the same, and deletes it."""
        after = []
        for part in filter(None, text.removeprefix("depend=").split(",")):
            if not (found := re.fullmatch(rf"({self.waits}):(\d+(\[\])?)", part)):
                raise Refusal(2, "qsub: illegal -W value")
            known = any(self.history or task.state != "ended" for task in self.named(found[2]))
            if self.array_flag == "-t" and (not known or found[1].endswith("array") != bool(found[3])):
                raise Refusal(2, "qsub: Invalid Job Dependency")
            if not known:
                return None
            after += [(task, "ok" in found[1]) for task in self.named(found[2])]
        return after

    def _environment(self, number, index):
        if index is None:
            return {"PBS_JOBID": f"{number}.{SERVER}"}
        return {"PBS_JOBID": f"{number}[{index}].{SERVER}", self.index_variable: str(index)}

    def _consider(self, task):
        super()._consider(task)
        if task.stuck == "dependency failed":
            self.stop([task], "deleted")

    def _attributes(self, task):
        waiting = "H" if task.stuck == "held" or task.blocked else "Q"
        comments = {"too big": "Can Never Run: Insufficient amount of resource: ncpus (R: 999 A: 16 T: 16)"}
        comment = comments.get(task.stuck) or (self.busy and "Not Running: Insufficient amount of resource: ncpus")
        code = (
            -29
            if task.stopped == "time"
            else task.code and (self.signalled - task.code if task.code < 0 else task.code)
        )
        return {
            "Job_Name": task.name,
            "job_state": {"queued": waiting, "running": "R", "ended": "F" if task.index is None else "X"}[task.state],
            "Hold_Types": "u" if task.stuck == "held" else "s" if task.blocked else "n",
            "depend": task.flags["-W"][-1].removeprefix("depend=") if task.blocked else None,
            "exec_host": "node1/0" if task.runs else None,
            "comment": comment if comment and task.state == "queued" else None,
            "substate": 91 if task.stopped == "deleted" else None,
            "Exit_status": code if task.state == "ended" else None,
            "run_count": task.runs or None,
        }


class Torque(PBSPro):
    array_flag, index_variable = "-t", "PBS_ARRAYID"
    of_a_job, of_a_host = ("walltime",), ("nodes", "mem")
    waits = "after(?:ok|any)(?:array)?"
    signalled = 256
    away = Refusal(1, f"cannot connect to server {SERVER} (errno=111)")

    def do_qsub(self, args, script):
        if any(int(cpus) > self.cpus for cpus in re.findall(r"ppn=(\d+)", " ".join(args))):
            raise Refusal(1, "qsub: submit error (Job exceeds queue resource limits MSG=cannot locate feasible nodes)")
        return super().do_qsub(args, script)

    def do_qstat(self, args, _):
        if args == ["--version"]:
            return 0, "", "Version: 6.1.3\nCommit: 0d31fbe6\n"
        flags, ids = read_flags(args, "", "-f -t -1", _USAGE)  # -x would mean XML
        tasks = [task for id in ids for task in self.named(id)]
        unknown = "".join(f"qstat: Unknown Job Id Error {id}\n" for id in ids if not self.named(id))
        out = "".join(_block(task.id, self._attributes(task), wrap="-1" not in flags) for task in tasks)
        return 153 if unknown else 0, out, unknown

    def do_qdel(self, ids, _):
        gone = [id for id in ids if all(task.state == "ended" for task in self.named(id))]
        for id in ids:
            self.delete(id)
        return 153 if gone else 0, "", "".join(f"qdel: nonexistent job id: {id}\n" for id in gone)

    def do_qselect(self, args, _):
        read_flags(args, "-u", "", _USAGE)
        return super().do_qselect(args, _)

    def _attributes(self, task):
        job = super()._attributes(task)
        code, runs, _ = job.pop("Exit_status"), job.pop("run_count"), job.pop("substate")
        return job | {
            "Job_Name": task.name if task.index is None else f"{task.name}-{task.index}",
            "job_state": "C" if task.state == "ended" else job["job_state"],
            "exit_status": code if code is None else {"time": -11, "deleted": 271}.get(task.stopped, code),
            "start_count": runs,
        }


def _block(id, attributes, wrap=True):
    lines = [f"    {name} = {value}" for name, value in attributes.items() if value is not None]
    folded = ["\n\t".join(re.findall(".{1,78}", line)) if wrap else line for line in lines]
    return "\n".join([f"Job Id: {id}.{SERVER}", *folded, "", ""])
