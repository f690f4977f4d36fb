"""The driver's own packages as requirements, for `packages="same"`."""

import contextlib
import importlib.metadata
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_NEVER = "sys_platform == 'never'"
"""As an override, this also keeps a package out that another depends on."""
_ABOUT_THE_PLATFORM = re.compile(r"sys_platform|platform_(system|machine|release)|os_name")


def pins() -> list[str]:
    found: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        if name := next(iter(distribution.metadata.get_all("Name") or ()), None):
            found.setdefault(canonicalize_name(name), distribution)  # the first on the path is the one imported
    conditions = _platform_conditions(found.values())
    lines, from_folders = [], []
    for name, distribution in sorted(found.items()):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        # An index may have a stranger's package under the name of one that is only here.
        if _is_sent_along(name, distribution, origin):
            lines.append(f"{name} ; {_NEVER}")
        elif _is_from_a_folder(distribution, origin):
            lines.append(f"{name} ; {_NEVER}")
            from_folders.append(name)
        else:
            pin = _pin(name, distribution, origin)
            lines.append(f"{pin} ; {conditions[name]}" if name in conditions else pin)
    if from_folders:
        warnings.warn(
            f'packages="same" leaves out what was installed from a local folder: {", ".join(from_folders)}. To send'
            " such a package along, name it in include=, or install it with `pip install -e`.",
            stacklevel=1,
        )
    return lines


def _is_sent_along(name: str, distribution: importlib.metadata.Distribution, origin: dict[str, Any]) -> bool:
    is_source_tree = distribution.read_text("PKG-INFO") and "-packages" not in str(distribution.locate_file(""))
    return bool(name == "hpc-workers" or origin.get("dir_info", {}).get("editable") or is_source_tree)


def _is_from_a_folder(distribution: importlib.metadata.Distribution, origin: dict[str, Any]) -> bool:
    # conda's packages are public ones, though they name the folder in which they were built.
    return "dir_info" in origin and (distribution.read_text("INSTALLER") or "").strip() != "conda"


def _pin(name: str, distribution: importlib.metadata.Distribution, origin: dict[str, Any]) -> str:
    if not origin.get("url", "file:").startswith("file:"):
        url, vcs = origin["url"], origin.get("vcs_info")
        inside = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{inside}" if vcs else f"{name} @ {url}{inside}"
    try:
        return f"{name}=={Version(distribution.version).public}"  # `+cpu` names a build for this machine
    except InvalidVersion:
        return name


def _platform_conditions(distributions: Iterable[importlib.metadata.Distribution]) -> dict[str, str]:
    """For packages that are here only because others need them on this platform: the marker that says so."""
    reasons: defaultdict[str, set[str]] = defaultdict(set)
    for text in (text for distribution in distributions for text in distribution.requires or ()):
        with contextlib.suppress(InvalidRequirement, ValueError):
            if "extra" not in text.partition(";")[2]:
                needed = Requirement(text)
                if needed.marker is None or needed.marker.evaluate():
                    reasons[canonicalize_name(needed.name)].add(str(needed.marker))
    return {
        name: " or ".join(f"({marker})" for marker in sorted(markers))
        for name, markers in reasons.items()
        if all(map(_ABOUT_THE_PLATFORM.search, markers))
    }
