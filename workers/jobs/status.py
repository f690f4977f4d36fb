"""A job's state, from what its files and its scheduler say together."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple, cast

from managers.batch import JobInfo
from managers.launch import Ending, State
from workers.jobs import layout, processes
from workers.jobs.history import Element, Facts, JobHistory, Submission
from workers.maps.job import ItemStatus, JobState

SUBMISSION_TIME = 120.0
"""The longest that a living submitter takes over one job."""
ORPHAN_TIME = 10.0
"""How long the submit command of a killed submitter is given to finish by itself."""
_OWN_COMPLAINT = re.compile(r"^(?:hpc-)?workers: (.*)", re.MULTILINE)


class ElementStatus(NamedTuple):
    """The state of those of an element's items that have no outcome yet."""

    state: JobState
    reason: str
    never_starts: bool = False
    """Whether the element is queued and can never start."""
    interrupted: bool = False
    """Whether its submitter was killed before the scheduler had it."""


class ElementFacts(NamedTuple):
    """What is known of an element, besides its records."""

    infos: list[JobInfo]
    ending: Facts | None
    """The scheduler's last word, once all of `infos` have ended."""
    log_tail: str
    """The end of the element's log, only if it ended without leaving a record."""
    root: str
    explain_exit: Callable[[int], tuple[str, str]]


def item_statuses(history: JobHistory, element_statuses: dict[tuple[int, int], ElementStatus]) -> list[ItemStatus]:
    statuses: list[ItemStatus] = []
    begun: set[tuple[int, int]] = set()
    for item, (submission, number) in enumerate(history.places):
        element, id = submission.elements[number], submission.ids[0][number] if submission.ids else ""
        if (recorded := element.outcomes.get(item)) is not None:
            _, state, seconds, peak, _, message, *_ = recorded[0]
            statuses.append(ItemStatus(cast(JobState, state), message, id, seconds, peak))
            continue
        current, is_next = element_statuses[submission.number, number], (submission.number, number) not in begun
        begun.add((submission.number, number))
        if current.state == "running" and not is_next:
            statuses.append(ItemStatus("queued", "waiting for the items before it in its chunk", id))
        else:
            seconds_so_far = _time_so_far(element, running=current.state == "running") if is_next else None
            statuses.append(ItemStatus(current.state, current.reason, id, seconds_so_far))
    return statuses


def _time_so_far(element: Element, *, running: bool) -> float | None:
    runs = [run for _, run in sorted(element.runs.items()) if "began" in run]
    if not runs:
        return None
    ends = [run["seen"] for run in runs[:-1]] + [time.time() if running and "end" not in runs[-1] else runs[-1]["seen"]]
    total: float = sum(end - run["began"] for run, end in zip(runs, ends, strict=True))
    return max(0.0, total - sum(outcome.seconds for outcome, _ in element.outcomes.values()))


def judge_unconfirmed(submission: Submission) -> ElementStatus:
    """The status of a submission that no scheduler has heard of."""
    plan = submission.plan
    patience = ORPHAN_TIME if processes.is_alive(plan.submitter) is False else SUBMISSION_TIME * len(plan.names)
    if time.time() < plan.created + patience:
        return ElementStatus("queued", f"being submitted by process {plan.submitter[1]} on {plan.submitter[0]}")
    return ElementStatus("lost", "Its submission was interrupted. Submit it again, or `resubmit` it.", interrupted=True)


def judge(submission: Submission, element: Element, evidence: ElementFacts, after: list[str]) -> ElementStatus:
    run = element.last_run
    if evidence.ending is not None:
        return _judge_ended(submission, element, evidence)
    info = next(info for info in evidence.infos if info.status.state is not State.ENDED)
    status = info.status
    if status.state is State.UNKNOWN:
        return ElementStatus("running" if run and "end" not in run else "queued", status.reason)
    if status.state is State.RUNNING:
        details = [info.node and f"on {info.node}", status.reason if status.reason.lower() != "running" else ""]
        return ElementStatus("running", ", ".join(filter(None, [*details, status.ending and status.ending.value])))
    if status.ending is Ending.NEVER_STARTS:
        return ElementStatus("queued", f"It can never start: {status.reason}. {status.fix}".strip(), never_starts=True)
    if status.ending is Ending.OUT_OF_MEMORY:  # HTCondor holds such a job instead of ending it
        return ElementStatus("queued", f"It ran out of memory, and is {status.reason}. {status.fix}", never_starts=True)
    detail = f" (to go on after run {max(element.runs)})" if run else f" (after {', '.join(after)})" if after else ""
    return ElementStatus("queued", status.reason + detail)


def ending_of(info: JobInfo, element: Element) -> Facts:
    status = info.status
    return {
        "at": time.time(),
        "runs": len(element.runs),
        "listed": info.listed,
        "node": info.node,
        "how": (status.ending or Ending.EXITED).name,
        "code": info.exit_code,
        "reason": status.reason,
        "fix": status.fix,
    }


def _judge_ended(submission: Submission, element: Element, evidence: ElementFacts) -> ElementStatus:
    ending, run, plan = evidence.ending or {}, element.last_run, submission.plan
    how, code = Ending.__members__.get(ending["how"], Ending.EXITED), ending["code"]
    node = ending["node"] or run.get("process", [""])[0]
    job = f"Job {evidence.infos[-1].id}" + (f" on {node}" if node else "")
    unwritable = f"The nodes must be able to write the registry's folder, {evidence.root}."
    resume = "`resubmit` goes on from the last checkpoint, if there is one."
    if element.damaged:
        return ElementStatus("lost", f"Its record in {element.damaged} is damaged. `resubmit` runs it again.")
    if how is Ending.CANCELLED:
        return ElementStatus("cancelled", f"{job} was cancelled in {plan.system}.")
    if code == layout.DISK_FULL:
        full = f"the disk of {evidence.root} is full, or your quota there is used up"
        return ElementStatus("failed", f"{job} could not write its results: {full}. Make room. {resume}")
    if code == layout.NO_REGISTRY:
        return ElementStatus("failed", f"{job} ended with exit code {code}: it cannot write its results. {unwritable}")
    if run.get("end") == "stranded":
        ahead = "Next time, successors= queues jobs beforehand that do so."
        return ElementStatus("lost", f"{job} had to stop, and could not be requeued: {run['why']}. {resume} {ahead}")
    if how is not Ending.EXITED:
        ended = ending["reason"] if plan.local else how.value
        ended += f": {ending['reason']}" if how is Ending.NEVER_STARTS else ""
        return ElementStatus("lost", " ".join(filter(None, [f"{job}: {ended}.", ending["fix"], resume])))
    complaint = _OWN_COMPLAINT.findall(evidence.log_tail)
    if code not in (None, 0, layout.ITEMS_FAILED, layout.RUN_AGAIN):
        what, fix = evidence.explain_exit(code)
        if run or code < 0:
            return ElementStatus("lost", f"{job} ended: {what}. {resume}")
        fix = fix or ("See its log." if evidence.log_tail else f"It left no log. {unwritable}")
        return ElementStatus("failed", f"{job} could not start: {what}. {fix}")
    if complaint:
        return ElementStatus("failed", f"{job} could not start: {complaint[-1]}")
    if time.time() < _last_files_due(submission, run, ending):
        state: JobState = "running" if run or ending["listed"] else "queued"
        return ElementStatus(state, f"{ending['reason']}; waiting for its files")
    if run:
        stopped = f"was stopped by {run['signal']}" if "signal" in run else "ended without a result"
        return ElementStatus("lost", f"{job} {stopped} ({ending['reason']}). {resume}")
    cause = "It was cancelled before it started, or its node cannot write there."
    return ElementStatus("lost", f"{job} left nothing in {evidence.root} ({ending['reason']}). {cause}")


def _last_files_due(submission: Submission, run: Facts, ending: Facts) -> float:
    """Until when files of an element that has ended may yet appear."""
    if submission.plan.local or ("signal" in run and run.get("end") != "requeued"):
        return 0
    if "seen" in run and "end" not in run and not ending["listed"]:
        # A running element writes a heartbeat, so this also holds if we asked the wrong cluster.
        return (
            0 if processes.is_alive(run["process"]) is False else float(run["seen"]) + layout.BEAT + layout.FILE_DELAY
        )
    return float(ending["at"]) + layout.FILE_DELAY
