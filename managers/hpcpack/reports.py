"""What job.exe prints: blocks of `Label : value` lines."""

import re
from collections.abc import Mapping

from managers.batch.job import JobInfo
from managers.launch import Ending, State, Status

Record = Mapping[str, str]
"""Labels are in lower case, without spaces. `Job Id` and `Task Id` are both `id`."""

_RUNNING = {"running", "finishing", "canceling"}
_ENDED = {"finished", "failed", "canceled"}
_CAUSES = {
    r"run ?time": Ending.TIME_LIMIT,
    r"preempt|pre-empt": Ending.PREEMPTED,
    r"unreachable|node (?:failure|became)": Ending.NODE_FAILURE,
    r"cancel": Ending.CANCELLED,
}


def records(printed: str) -> list[Record]:
    """Those that have an id and a state."""
    found: list[dict[str, str]] = []
    for label, value in re.findall(r"^([A-Za-z][A-Za-z ]*?)[ \t]*:[ \t]*(.*)", printed, re.MULTILINE):
        key = re.sub(r"^(?:job|task)(?=id$|name$)", "", label.replace(" ", "").lower())
        if key == "id":
            found.append({})
        if found:
            found[-1].setdefault(key, value.strip())
    return [record for record in found if record.get("state")]


def job_info(job: Record) -> JobInfo:
    return JobInfo(job["id"], _status("job", job), job.get("name", ""))


def task_info(id: str, job: Record, task: Record | None) -> JobInfo:
    """A task that never ran keeps its state when its job ends, so the job's state counts too."""
    whole = _status("job", job)
    if task is None:
        return JobInfo(id, Status(State.QUEUED, whole.reason) if whole.state is State.RUNNING else whole)
    status, code = _status("task", task), task.get("exitcode", "")
    if status.state is not State.ENDED and whole.state is not State.RUNNING:
        status = whole
    elif status.ending in (Ending.EXITED, Ending.CANCELLED) and whole.ending not in (None, Ending.EXITED):
        status = whole  # it was stopped with its job, which knows why
    exit_code = int(code) if status.state is State.ENDED and re.fullmatch(r"-?\d+", code) else None
    # Windows' crash codes are printed with a sign, which elsewhere would mean a signal.
    return JobInfo(id, status, job.get("name", ""), task.get("allocatednodes", ""), exit_code and exit_code % (1 << 32))


def _status(what: str, record: Record) -> Status:
    state = record["state"].lower()
    message = record.get("errormessage") or record.get("pendingreason") or ""
    reason = f"the {what} is {record['state']}" + (f" ({message})" if message else "")
    if state not in _ENDED and state != "canceling":
        return Status(State.RUNNING if state in _RUNNING else State.QUEUED, reason)
    usual = Ending.CANCELLED if state.startswith("cancel") else Ending.EXITED
    ending = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, message, re.IGNORECASE)), usual)
    return Status(State.ENDED if state in _ENDED else State.RUNNING, reason, ending)
