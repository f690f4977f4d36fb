"""The `flux` command, answering as flux-core 0.88 did."""

import json
import re
import signal
import time
from pathlib import Path

from tests.support.standins.engine import Engine, Refusal, read_flags

_DIGITS = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_WITH_VALUE = "-q -B -c -g -t -o -S --ntasks --job-name --input --output --env --define --dependency --urgency --log"
_NO_LIMIT = 4294967295


class Flux(Engine):
    time_signal = signal.SIGALRM
    away = Refusal(1, "flux-jobs: ERROR: Unable to connect to Flux: broker socket /run/flux/local was not found")
    uri = "local:///tmp/flux-a3r94S/local-0"
    """That of an allocation's instance."""
    lifetime = None
    """The seconds that the allocation has left."""

    def do_flux(self, args, _):
        return getattr(self, f"_{args[0]}")(args[1:])

    def delete(self, id):
        super().delete(id.partition("@")[0])

    def _getattr(self, args):
        assert args == ["local-uri"]
        return 0, f"{self.uri}\n", ""

    def _job(self, args):
        assert args == ["timeleft"]
        [task] = self.named(self.callers_env["JOB_NUMBER"])
        return 0, f"{int(task.since + task.limit - time.monotonic()) if task.limit else _NO_LIMIT}\n", ""

    def _bulksubmit(self, args):
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        flags, (command, _, *inputs) = read_flags(
            words, _WITH_VALUE, "", "flux bulksubmit: error: unrecognized arguments: {}"
        )
        assert command == "{{tmpdir}}/script"
        failed = False
        # Flux checks a large batch in several processes, so its ids need not rise in the order of the inputs.
        for index in inputs if "singleton" in flags.get("--dependency", ()) else reversed(inputs):
            try:
                said = _f58(self._submit(flags, index))
            except Refusal as refusal:
                said, failed = refusal.args[1], True
            Path(flags["--log"][-1].replace("{0}", index)).write_text(f"{said}\n", encoding="utf-8")
        return int(failed), "", ""

    def _submit(self, flags, index):
        last = {name: values[-1] for name, values in flags.items()}
        if "-q" in last:
            raise Refusal(1, f"[Errno 22] '{last['-q']}' is not a valid queue")
        limit = float(last.get("-t", "0s").removesuffix("s"))
        if self.lifetime and limit > self.lifetime:
            lengths = f"({limit / 3600:g}h) exceeds remaining instance lifetime ({self.lifetime / 60:g}m)"
            raise Refusal(1, f"[Errno 22] job duration {lengths}")
        name, after = last["--job-name"], []
        if "--define" in last:
            name = name.replace("{0.lane}", str(int(index) % int(last["--define"].removeprefix("lane=int(x)%"))))
        for kind, _, id in (text.partition(":") for text in flags.get("--dependency", ())):
            if kind == "singleton":
                after += [(task, False) for task in self.tasks if task.name == name]
            elif self.named(id):
                after += [(task, kind == "afterok") for task in self.named(id)]
            else:
                raise Refusal(1, f"[Errno 22] dependency: {kind}: id {id}: job not found")
        inherited = self.callers_env

        def environment(number, _):
            rules = (rule.replace("{0}", index).replace("{{id.dec}}", str(number)) for rule in flags["--env"])
            return inherited | dict(rule.split("=", 1) for rule in rules) | {"JOB_NUMBER": str(number)}

        return self.add(
            [None],
            environment,
            int(last.get("-c", 1)),
            "held" if last.get("--urgency") in ("0", "hold") else None,
            name=name,
            script=json.loads(Path(last["-S"].removeprefix("^files=")).read_text())["script"]["data"],
            flags=flags,
            after=after,
            limit=limit or self.lifetime,
        )

    def _jobs(self, args):
        flags, ids = read_flags([word.removesuffix("=0") for word in args], "", "--json -a --count", "{}")
        if bad := [id for id in ids if not id.isdigit()]:
            raise Refusal(2, f"flux-jobs: error: argument JOBID: invalid JobID value: '{bad[0]}'")
        records = [self._record(task) for task in self.tasks if not ids or task.id in ids]
        records = records if "--count" in flags else records[:1000]
        unknown = "".join(f"JobID {id} unknown\n" for id in ids if not self.named(id))
        if ids and not records:
            return 1, "", unknown
        return 0, json.dumps(records[0] if len(ids) == 1 else {"jobs": records}) + "\n", unknown

    def _cancel(self, ids):
        gone = {id: "job is inactive" if self.named(id) else "unknown job id" for id in ids if id not in self.queue()}
        for id in ids:
            self.delete(id)
        return int(bool(gone)), "", "".join(f"flux-cancel: ERROR: {_f58(int(id))}: {why}\n" for id, why in gone.items())

    def _pkill(self, args):
        pattern = args[-1].removeprefix("name:")
        tasks = [task for task in self.tasks if task.state != "ended" and re.search(pattern, task.name)]
        self.stop(tasks, "deleted")
        return (0, "", f"flux-pkill: INFO: Canceled {len(tasks)} jobs\n") if tasks else (1, "", "")

    def _consider(self, task):
        super()._consider(task)
        if task.stuck in ("too big", "dependency failed"):
            self.stop([task], task.stuck)

    def _record(self, task):
        too_big = "unsatisfiable request: need 1 slot(s) of 999 core(s), only 0 such slot(s) available"
        result, kind, note = {
            None: ("FAILED" if task.code else "COMPLETED", None, None),
            "deleted": ("CANCELED", "cancel", ""),
            "time": ("TIMEOUT", "timeout", "resource allocation expired"),
            "too big": ("FAILED", "alloc", f"{too_big} (total cores: {self.cpus})"),
            "dependency failed": ("FAILED", "dependency", "dependency afterok failed"),
        }[task.stopped]
        states = {"queued": "DEPEND" if task.blocked else "SCHED", "running": "CLEANUP" if task.stopped else "RUN"}
        code = 1 if task.code is None else 128 - task.code if task.code < 0 else task.code
        return {
            "id": task.number,
            "name": task.name,
            "state": states.get(task.state, "INACTIVE"),
            "urgency": 0 if task.stuck == "held" else 16,
            "dependencies": [f"after-finish={_f58(other.number)}" for other, _ in task.after if other.state != "ended"],
            "annotations": {"sched": {"reason_pending": "insufficient resources"}} if self.busy else {},
            "exception": {"occurred": True, "severity": 0, "type": kind, "note": note} if kind else {"occurred": False},
            **({"nodelist": self.node} if task.runs else {}),
            **({"result": result, "returncode": code} if task.state == "ended" else {}),
        }


def _f58(number):
    return (_f58(number // 58) if number >= 58 else "ƒ") + _DIGITS[number % 58]
