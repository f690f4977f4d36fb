"""What the user of a job is told unasked: where it does less, or other, than they may think."""

import contextlib
import math
import statistics

from managers.base import ClusterManager
from managers.local import LocalManager
from workers.api.statuses import UNSUCCESSFUL
from workers.errors import WorkersError
from workers.jobs import edits
from workers.jobs.history import History
from workers.jobs.layout import Spec
from workers.jobs.store import Look, Store
from workers.jobs.work import Work
from workers.observe.amounts import listed
from workers.observe.notices import flush_notices, notify, notify_once

_TINY, _WORTH_A_JOB = 2.0, 60.0
"""Seconds of work in one element. Starting one takes about as long as the first."""
_MANY_ELEMENTS, _MANY_ROUNDS = 10, 4


def on_submission(manager: ClusterManager, spec: Spec) -> None:
    args, options = manager.made_with
    is_default = isinstance(manager, LocalManager) and not any(args) and not options.get("n")
    if spec.kind != "map" and (manager.n or 1) > 1 and not is_default:
        verb = "run" if spec.kind == "command" else "submit"
        notify_once(
            ("ignored count", verb),
            f"`Registry.{verb}` starts one process with the resources of one worker, so the {manager.n} in {manager!r}"
            " is not used. For more CPUs give the manager cpus=; for many runs use `Registry.map`.",
        )


def on_submitting_again(store: Store, look: Look, manager: ClusterManager, work: Work) -> None:
    """The script has got its existing job back, though it asked for something else this time."""
    name, spec, state = look.history.name, look.history.spec, look.status.state
    if state in UNSUCCESSFUL and not store.schedulers.was_given(look.history.submissions[-1], manager):
        notify(
            f"nothing was submitted: the job {name!r} exists already, and is {state}. To run its unfinished items with"
            f" this manager, call `registry[{name!r}].resubmit(manager)`."
        )
    if state != "done" and (work.timeout, work.retries) != (spec.timeout, spec.retries):
        notify(
            f"the job {name!r} exists already, and keeps timeout={spec.timeout} and retries={spec.retries}. For others,"
            " submit the unfinished items under a new name."
        )
    flush_notices()


def on_resubmitting_stored_code(store: Store, history: History) -> None:
    with contextlib.suppress(WorkersError):
        if history.spec.kind != "command" and (names := edits.edited(store.folder, history)):
            notify(
                f"the code has changed since the job {history.name!r} was submitted ({listed(names)}), and the job"
                ' runs the earlier version again. For the new one, use `resubmit(code="current")` or `--code current`.'
            )


def on_tiny_items(store: Store, look: Look) -> None:
    """For a map that has ended."""
    history = look.history
    if not history.submissions or len(elements := history.submissions[0].elements) < _MANY_ELEMENTS:
        return
    times = [item.run_time for item in look.status.items if item.state == "done" and item.run_time is not None]
    if len(times) < history.spec.count / 2 or (each := statistics.fmean(times)) * len(elements[0].items) >= _TINY:
        return
    try:
        at_once = history.spec.max_running or store.schedulers.manager(history.submissions[0]).n or 2
    except WorkersError:
        return
    if len(elements) > _MANY_ROUNDS * at_once:
        size = math.ceil(min(_WORTH_A_JOB / max(each, 1e-6), history.spec.count / at_once))
        notify_once(
            ("tiny items", store.folder.root, history.name),
            f"the items of {history.name!r} took {each:.2g} s each, so its {len(elements)} jobs spent most of the time"
            f" starting. Next time, pass chunk_size={size}.",
        )
        flush_notices()
