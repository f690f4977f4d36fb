"""Managers by name: ours, and those that other packages declare as entry points."""

import difflib
from importlib.metadata import EntryPoint, entry_points

from managers import exports
from managers.base import ClusterManager
from managers.launch import ManagerError

GROUP = "hpc_workers.managers"


def find_manager(name: str) -> type[ClusterManager]:
    """The class of that name, such as `"SlurmManager"` or `"slurm"`. Letter case, `-` and `_` do not matter.

    An installed package can add names, but cannot take over one of ours.

    Raises:
        LookupError: there is none. The text lists those there are.
        ManagerError: the package that declares it is broken, or two packages declare it.
    """
    own = [known for known in exports.MODULES if known.endswith("Manager") and known != "ClusterManager"]
    for known in own:
        if _key(known) == _key(name):
            found: type[ClusterManager] = exports.load(known)
            return found
    declared = entry_points(group=GROUP)
    matches = {point.value: point for point in declared if _key(point.name) == _key(name)}
    if len(matches) > 1:
        raise ManagerError(f"The manager {name!r} is declared as {' and as '.join(sorted(matches))}. Uninstall one.")
    if matches:
        return _load(*matches.values())
    names = {_key(known): known for known in sorted([*own, *declared.names])}
    guess = "".join(f" Did you mean {names[near]}?" for near in difflib.get_close_matches(_key(name), names, n=1))
    raise LookupError(f"There is no manager {name!r}.{guess} There are {', '.join(names.values())}.")


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower())).removesuffix("manager")


def _load(point: EntryPoint) -> type[ClusterManager]:
    try:
        found = point.load()
    except Exception as error:
        raise ManagerError(f"The manager {point.name} could not be loaded from {point.value}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, ClusterManager)):
        raise ManagerError(f"The manager {point.name} is declared as {point.value}, which is not a ClusterManager.")
    return found
