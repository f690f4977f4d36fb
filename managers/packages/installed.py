"""The driver's own packages as requirements, for `packages="same"`."""

import contextlib
import importlib.metadata
import json
import re
from collections import defaultdict
from collections.abc import Iterable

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
    lines = []
    for name, distribution in sorted(found.items()):
        if (pin := _pin(name, distribution)) is None:
            lines.append(f"{name} ; {_NEVER}")
        else:
            lines.append(f"{pin} ; {conditions[name]}" if name in conditions else pin)
    return lines


def _pin(name: str, distribution: importlib.metadata.Distribution) -> str | None:
    """None for what the driver sends by itself. An index may have a stranger's package of that name."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_source_tree = distribution.read_text("PKG-INFO") and "-packages" not in str(distribution.locate_file(""))
    if name == "hpc-workers" or origin.get("dir_info", {}).get("editable") or is_source_tree:
        return None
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
