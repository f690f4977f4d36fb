"""What `packages=` asks for, as text that means the same in any process and on any machine."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from managers.text import decode, without_credentials

if TYPE_CHECKING:
    from pathlib import Path


class Packages(NamedTuple):
    """What `packages=` asks for. Registries store this class under its present name."""

    kind: str
    """The form of the request: `same`, `requirements` or `lock`."""
    python: str
    """The driver's minor version."""
    files: dict[str, str]
    """Texts by name, for the builder to give to uv."""
    folder: str = ""
    """The folder to which relative paths in the files refer, if there are any."""


Wanted = str | os.PathLike[str] | Sequence[str] | Packages
_FORMS = "packages takes 'same', a list of requirements, or the path of a requirements file or a uv.lock"
_INCLUDE = re.compile(r"(?:-(?P<short>[rc])\s*|--(?P<long>requirement|constraint)[=\s]\s*)(?P<path>.+)")
_EDITABLE = re.compile(r"(?:-e\s*|--editable[=\s]\s*)(.+)")
_SCP_STYLE = re.compile(r"^git\+([\w.-]+@[\w.-]+):/?")
"""The start of a source such as `git+git@host:path`, which older pips wrote and uv does not read."""
_RELATIVE_PATH = re.compile(r"(?m)^(?:(?:-f|--find-links)[=\s]*)?(?![/-]|\S*://)(?:\.|[^\s;@]*/|\S*\.whl\b)")
_SOURCE = re.compile(
    r"""(?mx)^(?: \w[\w.\[\],\ -]*@\ *                          # after a name
              | (?:-f|--find-links)[=\ ]*+(?!https?:)         # a folder of wheels
              | (?!-)(?=\.|[^\s;]*(?:/|\.whl\b|\.tar\.gz\b))  # by itself
    )(?P<source>[^\s;]+)"""
)


def gather(wanted: Wanted) -> Packages:
    """Read what `packages=` asks for. Call it in the user's process. Raises TypeError or ValueError."""
    python = "{}.{}".format(*sys.version_info)
    if isinstance(wanted, Packages):
        return wanted
    if wanted == "same":
        from managers.packages.installed import as_files

        return Packages("same", python, as_files())
    if isinstance(wanted, str | os.PathLike):
        from pathlib import Path  # it would slow the start of every script

        return _from_file(Path(wanted).expanduser().absolute(), python)
    if not isinstance(wanted, list | tuple | set | frozenset) or not all(isinstance(one, str) for one in wanted):
        raise TypeError(f"{_FORMS}, not {wanted!r}")
    return _of_requirements(python, {"requirements.txt": "\n".join(sorted(map(_checked, wanted)))}, "")


def sources_in(files: Mapping[str, str]) -> list[str]:
    """The repositories, URLs and paths from which requirements take packages, and whose content may change."""
    text = "\n".join(files.get(name, "") for name in ("requirements.txt", "constraints.txt"))
    return sorted({found["source"] for found in _SOURCE.finditer(text) if "#sha256=" not in found["source"]})


def _of_requirements(python: str, files: dict[str, str], folder: str) -> Packages:
    if sources := sources_in(files):
        from managers.packages.own import archives

        files |= archives(sources, folder)
    return Packages("requirements", python, files, folder)


def _checked(requirement: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    if requirement == "same" or re.fullmatch(r"[^@]*\.(txt|lock)", requirement):
        raise ValueError(f"A list in packages holds only requirements. Write packages={requirement!r}.")
    try:
        if re.search(r"[\0\r\n]", requirement.strip()):
            raise InvalidRequirement("it holds a line break or NUL")
        return str(Requirement(requirement.strip()))
    except InvalidRequirement as error:
        raise ValueError(
            without_credentials(f"packages: {requirement!r} is not a requirement such as 'numpy>=2': {error}")
        ) from None


def _from_file(path: "Path", python: str) -> Packages:
    if not path.is_file():
        raise ValueError(f"{_FORMS}. There is no file {path}. For one package, write a list: ['numpy'].")
    if path.name == "uv.lock":
        from managers.packages.own import of_lock

        files = {name: _read(path.with_name(name)) for name in ("uv.lock", "pyproject.toml")}
        # uv would look for these folders on the far side, though the lock says where each file is.
        files["pyproject.toml"] = re.sub(r"(?m)^find-links\s*=\s*\[[^]]*]", "", files["pyproject.toml"])
        return Packages("lock", python, files | of_lock(files["uv.lock"], path.parent))
    if path.suffix in (".toml", ".lock", ".yml", ".yaml", ".json"):
        raise ValueError(f"{_FORMS}, and {path.name} is neither. Export its packages as a requirements file.")
    lines = list(_lines(path, "requirements.txt", ()))
    files = {
        name: "\n".join(line for kind, line in lines if kind == name)
        for name in ("requirements.txt", "constraints.txt")
    }
    return _of_requirements(python, files, str(path.parent) * bool(_RELATIVE_PATH.search(files["requirements.txt"])))


def _lines(path: "Path", kind: str, within: tuple["Path", ...]) -> Iterator[tuple[str, str]]:
    """The lines of a requirements file, each with the name of the file that it belongs in.

    The far side cannot follow `-r` and `-c`, so that is done here.
    """
    if path.resolve() in within:
        raise ValueError(f"packages: {path} includes itself")
    text = re.sub(r"(?m)(^|[^\S\n])#.*", "", _read(path))  # first, since a backslash in a comment continues nothing
    for written in text.replace("\\\n", " ").splitlines():
        line = " ".join(written.split())
        if (included := _INCLUDE.fullmatch(line)) and "://" not in line:
            is_constraint = (included["short"] or included["long"]).startswith("c")
            other = path.parent / included["path"].strip("'\"")
            yield from _lines(other, "constraints.txt" if is_constraint else kind, (*within, path.resolve()))
        elif editable := _EDITABLE.fullmatch(line):
            source = _SCP_STYLE.sub(r"git+ssh://\1/", editable[1].strip("'\""))
            if "://" in source and not source.startswith("file:"):  # a local one travels as the project's code
                yield kind, source
        elif line:
            yield kind, line


def _read(path: "Path") -> str:
    try:
        return re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"packages: cannot read {path}: {error.strerror}") from None
