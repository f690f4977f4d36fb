"""The code that a job runs: the library and the user's project as they were at submission."""

import io
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import all_suffixes
from typing import Any

from workers.jobs import layout
from workers.jobs.folder import RegistryFolder
from workers.snapshot import cache

# Written for any Python, as it has to turn the wrong one away.
_START = """
import platform
def refuse(code, text):
    sys.stderr.write("hpc-workers: %s %s\\n" % (platform.node(), text))
    sys.exit(code)
if "%d.%d" % sys.version_info[:2] != {python!r}:
    found = "has Python %s at %s" % (platform.python_version(), sys.executable)
    needed = ", and the job needs {python}. Name one with python= or setup=, or pass packages='same'."
    refuse({other_python} + sys.version_info[1], found + needed)
import zipfile
packages, cache = {{}}, {{}}
try:
    with zipfile.ZipFile({root!a} + "/" + {library!a}) as archive:
        for path in archive.namelist():
            packages.setdefault(path.split("/")[0], {{}})[path] = archive.read(path)
except OSError as error:
    refuse({no_registry}, "cannot read the registry: %s" % error)
files = packages["workers"]  # a job keeps the release that submitted it, and an earlier one had the second name
exec(files.get("workers/snapshot/cache.py") or files["workers/shipping/cache.py"], cache)
cache["provide"](packages)
from workers.jobs.element import main
sys.exit(main({root!a}, {submission!a}, sys.argv[1]))
"""


def take(
    folder: RegistryFolder, include: Sequence[str], *, work: bytes | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Store the code, unless an earlier job stored the same. Raises ValueError for `include`.

    Returns `Spec.code`, and for each module's file where the script has it. `work` is the pickled work, if that may
    import the project.
    """
    from workers.coordinator.bootstrap import library_files
    from workers.snapshot.project import read_files
    from workers.snapshot.taking.include import project_files, resolve, sources_as_imported

    included = resolve(include) if work is None else project_files(include, work)
    texts = {} if work is None else sources_as_imported()
    present = set(folder.names("code"))
    sources = {path: text for files in library_files(whole=True).values() for path, text in files.items()}
    name = f"library-{cache.digest(sources)}.zip"
    if name not in present:
        folder.create("code")
        folder.write(f"code/{name}", _zipped(sources))
    code: dict[str, Any] = {"library": f"code/{name}"}
    for kind, origins in (("project", included.packages), ("data", included.data)):
        if files := read_files(origins):
            if kind == "project":
                files |= {path: texts[origin] for path, origin in origins.items() if origin in texts}
            name = f"{kind}-{cache.digest(files)}.{folder.user}"  # another user's copy cannot be read
            if name not in present:
                folder.publish(f"code/{name}", files)
            code[kind] = f"code/{name}"
    code["executable"] = [path for path, origin in included.data.items() if os.access(origin, os.X_OK)]
    # A package that is included whole has its data files beside its copy.
    whole = {path.partition("/")[0] for path in included.packages if not path.endswith(tuple(all_suffixes()))}
    return code, {path: origin for path, origin in included.packages.items() if path.partition("/")[0] not in whole}


def start_program(root: str, submission: str, spec: layout.Spec) -> str:
    """What a job's Python runs first, with the plan's name as its argument."""
    from managers.script import OTHER_PYTHON

    codes = {"other_python": OTHER_PYTHON, "no_registry": layout.NO_REGISTRY}
    return _START.format(root=root, submission=submission, library=spec.code["library"], python=spec.python, **codes)


def install(
    root: str, code: Mapping[str, Any], *, for_children: bool
) -> tuple[Any, dict[str, tuple[int, bool]]] | None:
    """On the node. The snapshot goes first, since PYTHONPATH or an editable install may lead to today's files.

    Returns the `IncludedFiles`, and what they are to be for each item.
    """
    if "project" in code:
        sys.path.insert(0, project := f"{root}/{code['project']}")
        if for_children:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [project, os.environ.get("PYTHONPATH")]))
    if "data" not in code:
        return None
    from workers.snapshot.entering.placing import IncludedFiles, place
    from workers.snapshot.manifest import digest_of
    from workers.snapshot.project import read_files, walk

    files = read_files(origins := dict(walk(f"{root}/{code['data']}", ".")))
    # The job imports its own copy of a module, so the user's may have been edited since.
    copies = dict(walk(f"{root}/{code['project']}", ".")) if "project" in code else {}
    place(files, executable=code["executable"], optional=files)
    wanted = {
        path: (digest_of(content), path in code["executable"])
        for path, content in files.items()
        if not (path.endswith(".py") and path in copies)
    }
    return IncludedFiles(os.getcwd(), lambda path, _: cache.read(origins[path]) or b"", digest_of), wanted


def _zipped(files: cache.Files) -> bytes:
    import zipfile

    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return buffer.getvalue()
