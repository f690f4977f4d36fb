"""Which of the code that a job uses has been edited since it was stored. Nothing is imported or run to find out."""

import ast
import os

from workers.jobs import script
from workers.jobs.folder import Folder
from workers.jobs.history import History
from workers.shipping.cache import read
from workers.store import evidence, keys
from workers.store.former import uses as former
from workers.store.uses import Surroundings, Uses
from workers.store.values import PYTHON


def project_folders(history: History) -> list[str]:
    """Where the job's modules are today. The working folder comes first, for a project that was moved or copied."""
    folders = history.code().spec.folders or [one.plan.cwd for one in history.submissions[:1]]
    return [folder for folder in dict.fromkeys([os.getcwd(), *folders]) if os.path.isdir(folder)]


def script_file(history: History, file: str | None) -> str | None:
    """Where the script that was `file` is today, by the same rule."""
    if file is None or not history.submissions:
        return file
    here = os.path.join(os.getcwd(), file.removeprefix(os.path.join(history.submissions[0].plan.cwd, "")))
    return here if os.path.isfile(here) else file


def uses_of(uses: Uses) -> dict[str, str]:
    """For `Spec.uses`: the user's functions, classes and values, by the names that the user knows them by."""
    found: dict[str, list[bytes]] = {}
    for label, digest in sorted(uses.digests.items()):
        if ":" in label and " " not in label and not label.endswith(":{}"):
            found.setdefault(evidence.shown(label), []).append(digest)
    return {name: keys.hashed(b"".join(digests)).hex() for name, digests in found.items()}


def stored_script(folder: Folder, history: History) -> bytes | None:
    """The script's text at the last submission, if it was copied with the project."""
    spec = history.code().spec
    if spec.script is None or "project" not in spec.code or os.path.dirname(spec.script) not in spec.folders:
        return None
    return folder.read(f"{spec.code['project']}/{os.path.basename(spec.script)}")


def edited(folder: Folder, history: History) -> list[str]:
    """Names such as `model.fit`."""
    spec = history.code().spec
    found: set[str] = set()
    running = script.running_names().get(spec.title)
    if spec.python == PYTHON and getattr(running, "__module__", None) == "__main__" and callable(running):
        now = former.uses_of(running) if spec.function_digest else uses_of(Uses(running, Surroundings()))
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
