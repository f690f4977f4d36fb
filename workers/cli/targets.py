"""Makes a manager from the command line: a queue, a kind of manager or an SSH host, with `-o KEY=VALUE`."""

import argparse
import inspect
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from typing import Any, get_type_hints

import managers
from managers import SSHManager, find_manager
from managers.base import ClusterManager
from managers.batch import BatchManager, BatchOptions
from managers.queues import limits
from managers.queues.files import NoSuchQueue, Queue, find_queue
from managers.queues.recipe import Recipe, option_types, overlay
from managers.queues.remote import LOGIN_OPTIONS, Logins
from managers.queues.values import Value, slip_for

# Several schedulers have a qsub, and Slurm may imitate it too, so each is known by a command that is its alone.
_TELLTALES = {
    "sbatch": "slurm",
    "bsub": "lsf",
    "qconf": "gridengine",
    "pbsnodes": "pbs",
    "condor_submit": "htcondor",
    "cluscfg": "hpcpack",
    "flux-python": "flux",  # an unrelated tool for Kubernetes is also called flux
}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="PATH", help="a queue file or its folder, instead of the usual places")


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        *("-o", "--option"),
        dest="options",
        metavar="KEY=VALUE",
        type=_pair,
        action="append",
        default=[],
        help="an option of the manager, such as time=30m, via=login or env=NAME=value; repeat a key for a list",
    )


def local_scheduler() -> str | None:
    """The name of the manager for the scheduler on PATH."""
    if os.environ.get("FLUX_URI") and shutil.which("flux"):
        return "flux"  # an instance may run inside another scheduler's job, and is then the nearer one
    return next((name for program, name in _TELLTALES.items() if shutil.which(program)), None)


def resolve(name: str | None, config: str | None) -> Queue | type[ClusterManager]:
    """The queue of this name, or else the manager. With no name: the primary queue, or this machine's scheduler.

    Raises:
        NoSuchQueue: it is neither.
    """
    try:
        return find_queue(name, config)
    except NoSuchQueue as missing:
        if name is None and missing.names:
            raise
        try:
            return find_manager((local_scheduler() or "local") if name is None else name)
        except LookupError:
            if name is not None and (meant := misspelt_manager(name)):
                raise NoSuchQueue(f"{missing} Did you mean the manager {meant!r}?", missing.names) from None
            raise missing from None


def resolve_or_host(name: str | None, config: str | None, hint: str) -> Queue | type[ClusterManager] | str:
    """Like `resolve`, but any other name is an SSH host's. Raises ValueError with `hint` if a mistake is likelier."""
    try:
        return resolve(name, config)
    except NoSuchQueue as missing:
        if name is None:
            raise
        # A slip of the finger should not send a login to some stranger's machine.
        if config or "/" in name or slip_for(name.lower(), missing.names) or misspelt_manager(name):
            raise ValueError(f"{missing} For an SSH host, {hint}.") from None
        return name


def manager_for(name: str, config: str | None, pairs: list[tuple[str, str]], n: int | None) -> ClusterManager:
    """The manager for a queue, a kind of manager or an SSH host. Raises ValueError for a bad name or option."""
    target = resolve_or_host(name, config, "write --on ssh -o hosts=HOST")
    if not isinstance(target, str):
        return build(target, pairs, n)
    try:
        return SSHManager([(target, n or "auto")], **typed(pairs, option_types(SSHManager)))
    except TypeError as error:
        raise ValueError(str(error)) from None


def misspelt_manager(name: str) -> str | None:
    """The manager that was probably meant. A name such as `slurm1` is more likely a host's."""
    known = [known.lower().removesuffix("manager") for known in managers.__all__ if known.endswith("Manager")]
    return slip_for(name.lower(), set(known) - {"cluster"}) if name.isalpha() else None


def build(
    target: Queue | type[ClusterManager],
    pairs: list[tuple[str, str]],
    n: int | None = None,
    *,
    trial: bool = False,
    logins: Logins | None = None,
) -> ClusterManager:
    """Make the target's manager, with the `-o` options. Raises ValueError for an option that it does not take."""
    try:
        if isinstance(target, Queue):
            for_login = [pair for pair in pairs if pair[0] in LOGIN_OPTIONS and target.type == "REMOTE"]
            recipe = Recipe(target, typed(for_login, get_type_hints(BatchOptions)), logins)
            try:
                return recipe.manager(n, typed(pairs, recipe.option_types, recipe.variable_names), trial=trial)
            finally:
                for note in recipe.notes:
                    print(f"note: {note}", file=sys.stderr)
        if target is SSHManager and "hosts" not in dict(pairs):
            raise ValueError("SSHManager needs -o hosts=HOST.")
        types = option_types(target)
        count = n if n is not None or not trial else 1
        options: dict[str, Any] = {"n": count} if "n" in types else {}
        return target(**options | typed(pairs, types))
    except TypeError as error:
        raise ValueError(str(error)) from None


def rebuild(manager: ClusterManager, pairs: list[tuple[str, str]]) -> ClusterManager:
    """A manager like this one, with these options too. Raises ValueError for an option that it does not take."""
    from managers.queues.site_script import SiteScript  # Jinja2 takes a while to import

    kind, (args, options) = type(manager), manager.made_with
    by_position = dict(zip(list(inspect.signature(kind.__init__).parameters)[1:], args, strict=False))
    types, script = option_types(kind), options.get("template")
    try:
        if not (issubclass(kind, BatchManager) and isinstance(script, SiteScript)):
            return kind(**overlay(by_position | options, typed(pairs, types)))
        changes = typed(pairs, types, script.variable_names)
        changed = overlay(by_position | options, changes)
        only_variables = script.variable_names - types.keys()
        arguments = {name: value for name, value in changed.items() if name not in only_variables and value is not None}
        rebuilt = script.for_another(kind, arguments, {name: changed[name] for name in changes})
        limits.enforce(script.limits, rebuilt)
        return rebuilt
    except TypeError as error:
        raise ValueError(str(error)) from None


def typed(pairs: list[tuple[str, str]], types: Mapping[str, Any], variables: Collection[str] = ()) -> dict[str, Any]:
    """The `-o` options, each converted to its type. `variables` are those of a queue's template."""
    options: dict[str, Any] = {}
    for key in dict(pairs):
        texts = [text for other, text in pairs if other == key]
        if key == "env":
            options[key] = dict(text.split("=", 1) for text in texts)
        elif key in variables and key not in types:
            options[key] = Value.typed(key, texts, "-o").variable()
        else:
            options[key] = Value.typed(key, texts, "-o").option(types.get(key, str))
    return options


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text!r}")
    if key == "env" and "=" not in value:
        raise argparse.ArgumentTypeError("write a variable as -o env=NAME=value")
    if key == "template":
        raise argparse.ArgumentTypeError("template takes a function. Name your own script in a queue file's `script`.")
    return key.replace("-", "_"), value
