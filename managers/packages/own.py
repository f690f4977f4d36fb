"""The user's own packages, which no index has: noting what they are, and packing them when a builder asks."""

import base64
import hashlib
import importlib.metadata
import io
import json
import os
import re
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from managers.launch import ManagerError
from managers.packages import builder
from managers.packages.stamps import local_path

MAX_BYTES = 100 << 20
_OF_THE_INSTALLER = re.compile(r".*\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)|.*\.pyc")


def archives(sources: Iterable[str], folder: str) -> dict[str, str]:
    """An entry of `Packages.files`: the path and digest of each source that is a wheel or an sdist on this machine."""
    paths = {source: Path(folder, local_path(source)) for source in sources}
    found = {
        source: [str(path), builder.file_digest(str(path))]
        for source, path in paths.items()
        if path.name.endswith((".whl", ".tar.gz", ".zip")) and os.access(path, os.R_OK)
    }
    return {builder.ARCHIVES: json.dumps(found)} if found else {}


def of_lock(text: str, folder: Path) -> dict[str, str]:
    """Entries of `Packages.files`: the lock's packages that are files on this machine, and those that are folders."""
    files: dict[str, list[str]] = {}
    folders = []
    for package in (lock := tomllib.loads(text)).get("package", ()):
        source = package.get("source", {})
        listed = [*package.get("wheels", ()), package.get("sdist", {})]
        within = folder / local_path(source.get("registry", ""))
        paths = [folder / source["path"]] if "path" in source else []
        paths += [within / one["path"] for one in listed if "path" in one]
        paths += [Path(local_path(one["url"])) for one in listed if one.get("url", "").startswith("file:")]
        if here := [str(path) for path in paths if path.is_file()]:
            files.setdefault(package["name"], []).extend(here)
        elif source.keys() & {"editable", "virtual", "directory"}:
            folders.append(package["name"])
    local = {"files": files, "folders": folders, "choices": _choices_as_installed(lock)}
    return archives([path for paths in files.values() for path in paths], "") | {builder.LOCAL: json.dumps(local)}


def _choices_as_installed(lock: Mapping[str, Any]) -> list[str]:
    """uv's flags for those of the project's extras and groups whose packages this process has."""
    roots = [one for one in lock.get("package", ()) if "." in (one.get("source") or {}).values()]
    chosen = [
        (kind, name)
        for kind, table in (("extra", "optional-dependencies"), ("group", "dev-dependencies"))
        for name, needs in (roots[0].get(table, {}) if roots else {}).items()
        if needs and all(map(_is_installed, needs))
    ]
    for rivals in lock.get("conflicts", ()):  # as a CPU and a GPU build are
        for later in [one for one in chosen if any(rival.get(one[0]) == one[1] for rival in rivals)][1:]:
            chosen.remove(later)
    return ["--no-default-groups", *(f"--{kind}={name}" for kind, name in chosen)]


def _is_installed(need: Mapping[str, str]) -> bool:
    """Whether a lock's dependency is installed or not needed. A lock names the version only where it has several."""
    from packaging.markers import Marker  # a worker that imports a manager may lack it

    if "extra" not in (marker := need.get("marker", "extra")) and not Marker(marker).evaluate():
        return True
    found = importlib.metadata.distributions(name=need["name"])
    return any(one.version == need.get("version", one.version) for one in found)


def pack(files: Mapping[str, str], name: str) -> tuple[str, str] | None:
    """The file name and the Base64 content of what a builder asks for. None for an installed package that is too large.

    Raises:
        ManagerError: this process does not have it as it was when the manager was made.
    """
    try:
        if builder.INSTALLED in files:
            packed = _installed_as_wheel(name, json.loads(files[builder.INSTALLED])[name])
        else:
            packed = _archive(*json.loads(files[builder.ARCHIVES])[name])
    except (OSError, importlib.metadata.PackageNotFoundError) as error:
        raise ManagerError(
            f"packages= must send your own {name}, but this process does not have it as it was when the manager was"
            f" made: {error}. Make the manager again, on the machine that builds or launches from it."
        ) from None
    return packed and (packed[0], base64.b64encode(packed[1]).decode())


def _archive(path: str, digest: str) -> tuple[str, bytes]:
    if os.path.getsize(path) > MAX_BYTES:
        raise ManagerError(
            f"packages= cannot send {path}, which is over {MAX_BYTES >> 20} MiB."
            " Copy it to the same path on the far side."
        )
    if hashlib.sha256(content := Path(path).read_bytes()).hexdigest() != digest:
        raise OSError("the file has changed")
    return os.path.basename(path), content


def _installed_as_wheel(name: str, noted: Mapping[str, Any]) -> tuple[str, bytes] | None:
    distribution = importlib.metadata.distribution(name)
    if (now := builder.describe(distribution))["digest"] != noted["digest"]:
        raise OSError("other files are installed")
    paths = {str(file): Path(str(file.locate())) for file in distribution.files or ()}
    paths = {member: path for member, path in paths.items() if not _OF_THE_INSTALLER.fullmatch(member)}
    if sum(path.stat().st_size for path in paths.values()) > MAX_BYTES:
        return None
    info = next(member for member in paths if member.endswith(".dist-info/WHEEL")).removesuffix("/WHEEL")
    data, generated = info.removesuffix("dist-info") + "data", distribution.entry_points.names
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
        for member, path in paths.items():
            content, outside = path.read_bytes(), member.rpartition("../")[2]
            if outside != member and outside.startswith(("bin/", "Scripts/")):
                if path.name.removesuffix(".exe") in generated:
                    continue
                member, content = f"{data}/scripts/{path.name}", re.sub(rb"\A#!.*python.*", b"#!python", content)
            elif outside != member:
                member = f"{data}/data/{outside}"
            wheel.writestr(zipfile.ZipInfo.from_file(path, member, strict_timestamps=False), content, wheel.compression)
        record = "".join('"{}",,\n'.format(one.replace('"', '""')) for one in [*wheel.namelist(), f"{info}/RECORD"])
        wheel.writestr(f"{info}/RECORD", record)
    tag = "-".join(".".join(sorted(set(part))) for part in zip(*(one.split("-") for one in now["tags"]), strict=True))
    return f"{name.replace('-', '_')}-{distribution.version.replace('-', '_')}-{tag}.whl", packed.getvalue()
