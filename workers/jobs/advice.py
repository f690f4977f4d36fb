"""Notices that tell a job's user where the job does less than they may expect, or something else."""

import ast
import contextlib
import math
import os
import statistics

from managers.base import ClusterManager
from managers.local import LocalManager
from workers.errors import WorkersError
from workers.evidence import catalogue
from workers.jobs import script
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import JobHistory
from workers.jobs.layout import Spec
from workers.jobs.store import Look, RegistryAccess
from workers.jobs.work import JobWork
from workers.maps.job import UNSUCCESSFUL
from workers.observe.notices import flush_notices, notify, notify_once
from workers.observe.text import listed
from workers.snapshot.cache import read
from workers.store import keys
from workers.store.former import uses as former
from workers.store.uses import ItemSurroundings, Uses
from workers.store.values import PYTHON

# Which of the code that a job uses has been edited since it was stored. Nothing is imported or run to find out.


def project_folders(history: JobHistory) -> list[str]:
    """Where the job's modules are today. The working folder comes first, for a project that was moved or copied."""
    folders = history.code().spec.folders or [one.plan.cwd for one in history.submissions[:1]]
    return [folder for folder in dict.fromkeys([os.getcwd(), *folders]) if os.path.isdir(folder)]


def script_file(history: JobHistory, file: str | None) -> str | None:
    """Where the script that was `file` is today. The working folder comes first, as in `project_folders`."""
    if file is None or not history.submissions:
        return file
    here = os.path.join(os.getcwd(), file.removeprefix(os.path.join(history.submissions[0].plan.cwd, "")))
    return here if os.path.isfile(here) else file


def uses_of(uses: Uses) -> dict[str, str]:
    """`Spec.uses`: a digest of each of the user's functions, classes and values, by the name that the user knows."""
    found: dict[str, list[bytes]] = {}
    for label, digest in sorted(uses.digests.items()):
        if ":" in label and " " not in label and not label.endswith(":{}"):
            found.setdefault(catalogue.shown(label), []).append(digest)
    return {name: keys.hashed(b"".join(digests)).hex() for name, digests in found.items()}


def stored_script(folder: RegistryFolder, history: JobHistory) -> bytes | None:
    """The script's text at the last submission, if it was copied with the project."""
    spec = history.code().spec
    if spec.script is None or "project" not in spec.code or os.path.dirname(spec.script) not in spec.folders:
        return None
    return folder.read(f"{spec.code['project']}/{os.path.basename(spec.script)}")


def edited_names(folder: RegistryFolder, history: JobHistory) -> list[str]:
    """The names, such as `model.fit`, of the code that the job uses and that was edited since it was stored."""
    spec = history.code().spec
    found: set[str] = set()
    running = script.running_names().get(spec.title)
    if spec.python == PYTHON and getattr(running, "__module__", None) == "__main__" and callable(running):
        now = former.uses_of(running) if spec.function_digest else uses_of(Uses(running, ItemSurroundings()))
        found.update(former.changed(spec.uses, now))
    if "project" not in spec.code:
        return sorted(found)
    # Each entry of `uses` counts, and so does what it is part of: `model.Net` for `model.Net.step`.
    used = {name.rsplit(".", cut)[0] for name in spec.uses for cut in range(name.count(".") + 1)}
    folders, copy = project_folders(history), spec.code["project"]
    for stored, old in folder.gather([copy], (".py",), {}).items():
        path = stored.removeprefix(f"{copy}/")
        file = next(filter(os.path.isfile, (os.path.normpath(f"{place}/{path}") for place in folders)), None)
        if file is not None and (new := read(file)) != old:
            module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            is_script = file == script_file(history, spec.script)
            for name in _differing(old or b"", new or b"", count_removed=not is_script):
                label = name if is_script else f"{module}.{name}"
                if label in used or module in spec.uses or not spec.uses:
                    found.add(label)
    return sorted(found)


def _differing(old: bytes, new: bytes, *, count_removed: bool) -> list[str]:
    """Global names whose definitions differ in more than comments and layout."""
    before, after = _definitions(old), _definitions(new)
    return [name for name in before if before[name] != after.get(name) and (count_removed or name in after)]


def _definitions(source: bytes) -> dict[str, list[str]]:
    try:
        return {name: list(map(ast.dump, statements)) for name, statements in script.bindings(source, "").items()}
    except (SyntaxError, ValueError):
        return {}


# The advice

_TINY, _WORTH_A_JOB = 2.0, 60.0
"""Seconds of work in one element: too few, and enough. Starting an element takes about as long as the first."""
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


def on_submitting_again(store: RegistryAccess, look: Look, manager: ClusterManager, work: JobWork) -> None:
    """Tell the user if the script got its existing job back, though it asked for something else this time."""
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


def on_resubmitting_stored_code(store: RegistryAccess, history: JobHistory) -> None:
    with contextlib.suppress(WorkersError):
        if history.spec.kind != "command" and (names := edited_names(store.folder, history)):
            notify(
                f"the code has changed since the job {history.name!r} was submitted ({listed(names)}), and the job"
                ' runs the earlier version again. For the new one, use `resubmit(code="current")` or `--code current`.'
            )


def on_tiny_items(store: RegistryAccess, look: Look) -> None:
    """Suggest a larger `chunk_size` if the jobs of a map that has ended spent most of their time starting."""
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
