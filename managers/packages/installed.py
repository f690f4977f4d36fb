"""The driver's own packages as requirements, for `packages="same"`."""

import contextlib
import importlib.metadata
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from managers.packages.builder import INSTALLED, describe

_NEVER = "sys_platform == 'never'"
"""A marker that never holds. As an override, it also keeps a package out that another depends on."""
_ABOUT_THE_PLATFORM = re.compile(r"sys_platform|platform_(system|machine|release)|os_name")
_OWN_LABEL = re.compile(r"\+(?!(cpu|cu\d|cuda|rocm|xpu|mkl))")
"""The start of a version's label that marks a changed package, as `+lab1` does. `+cpu` names a public one's build."""


def as_files() -> dict[str, str]:
    """The `Packages.files` for "same": the requirements, and what tells each package from a namesake."""
    found: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        if name := next(iter(distribution.metadata.get_all("Name") or ()), None):
            found.setdefault(canonicalize_name(name), distribution)  # the first on the path is the one imported
    conditions = _platform_conditions(found.values())
    lines, described = [], {}
    for name, distribution in sorted(found.items()):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        # An index may have a stranger's package under the name of one that is only here.
        if _is_sent_along(name, distribution, origin):
            lines.append(f"{name} ; {_NEVER}")
            continue
        # conda's packages are public ones, though they name the folder in which they were built.
        origin = {} if (distribution.read_text("INSTALLER") or "").strip() == "conda" else origin
        described[name] = facts = describe(distribution)
        facts["is_own"] = _is_own(origin, facts)
        pin = _pin(name, distribution, origin)
        lines.append(f"{pin} ; {conditions[name]}" if name in conditions else pin)
    return {"requirements.txt": "\n".join(lines), INSTALLED: json.dumps(described)}


def _is_sent_along(name: str, distribution: importlib.metadata.Distribution, origin: dict[str, Any]) -> bool:
    is_source_tree = distribution.read_text("PKG-INFO") and "-packages" not in str(distribution.locate_file(""))
    return bool(name == "hpc-workers" or origin.get("dir_info", {}).get("editable") or is_source_tree)


def _is_own(origin: dict[str, Any], facts: dict[str, Any]) -> bool:
    """Whether only the installed files will do. A compiled package is better fetched from its URL on the far side."""
    if "url" in origin:
        return bool(origin["url"].startswith("file:") or (facts["digest"] and not facts["machine"]))
    return bool(facts["digest"] and _OWN_LABEL.search(facts["version"] or ""))


def _pin(name: str, distribution: importlib.metadata.Distribution, origin: dict[str, Any]) -> str:
    if not origin.get("url", "file:").startswith("file:"):
        url, vcs = origin["url"], origin.get("vcs_info")
        parts = [origin.get("archive_info", {}).get("hash")]
        parts.append(origin.get("subdirectory") and f"subdirectory={origin['subdirectory']}")
        inside = "#" * any(parts) + "&".join(filter(None, parts))
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{inside}" if vcs else f"{name} @ {url}{inside}"
    try:
        return f"{name}=={Version(distribution.version).public}"  # `+cpu` names a build for this machine
    except InvalidVersion:
        return name


def _platform_conditions(distributions: Iterable[importlib.metadata.Distribution]) -> dict[str, str]:
    """The marker of each package that is installed only because others need it on this platform."""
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
