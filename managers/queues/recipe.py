"""Makes a manager from a queue's entry: the kind that its `queue_type` means, with its options."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, get_type_hints

from managers.base import ClusterManager, whole_number
from managers.batch import BatchManager, BatchOptions
from managers.lookup import find_manager
from managers.queues import limits, remote
from managers.queues.files import Queue
from managers.queues.limits import Limits
from managers.queues.values import Value, plain_key, slip_for, suggestion
from managers.slurm import SlurmManager
from managers.ssh import SSHManager
from managers.synonyms import advice, resource_named, unknown_option

if TYPE_CHECKING:
    from managers.queues.template import Template

_OWN_KEYS = ("script", "description", *limits.KEYS, *remote.KEYS)
_OF_A_SCHEDULER = ("memory", "max_memory", "time", "warn_before", "replace", "partition", "account", "qos")
TRIAL_SECONDS = 600
_PYSQA_TYPES = {"SLURM": "slurm", "GENT": "slurm", "SGE": "gridengine", "TORQUE": "pbs", "LSF": "lsf", "FLUX": "flux"}
_WITHOUT_MANAGER = {"MOAB": "Use TORQUE or SLURM, whichever Moab runs on."}
_ADDITIVE = ("setup", "options", "include")


def _manager_type(queue: Queue) -> type[ClusterManager]:
    try:
        return find_manager(_PYSQA_TYPES.get(queue.type, queue.type))
    except LookupError as error:
        if queue.type in _WITHOUT_MANAGER:
            raise queue.kind.mistake(f"there is no manager for {queue.type}. {_WITHOUT_MANAGER[queue.type]}") from None
        near = suggestion(queue.type, [*_PYSQA_TYPES, "REMOTE"])
        raise queue.kind.mistake(f"unknown type {queue.type!r}.{near}" if near else str(error)) from None


def option_types(kind: type[ClusterManager]) -> dict[str, Any]:
    """The type of each argument that can be written in a file."""
    hints = get_type_hints(kind.__init__)
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    named = {p.name: hints.get(p.name, str) for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return {name: hint for name, hint in (get_type_hints(kind.option_types) | named).items() if name != "template"}


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `base` with those of `top` laid over them.

    Variables and flags are added, so that asking for one more does not drop those that the site needs.
    """
    merged = {**base, **top}
    for name in base.keys() & top.keys():
        if base[name] is None or top[name] is None:
            continue
        if name == "env" and isinstance(top[name], Mapping):
            merged[name] = {**base[name], **top[name]}
        elif name in _ADDITIVE:
            merged[name] = [*_as_list(base[name]), *_as_list(top[name])]
    return merged


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class Recipe:
    """All that a queue says, read and checked. For a REMOTE queue that takes a login.

    Args:
        overrides: those that `manager` will get. Some have a say in the login.
        logins: keeps the login open for later use.

    Raises:
        ValueError: a mistake, with its file and line.
        ManagerError: the login failed.
    """

    def __init__(
        self, queue: Queue, overrides: Mapping[str, Any] | None = None, logins: remote.Logins | None = None
    ) -> None:
        self.queue = queue
        self.notes: list[str] = []
        """Notes on what in the file has no effect. `manager` may add to them."""
        self._options: dict[str, Any] = {}
        self._written: dict[str, Value] = {}
        self._variables: dict[str, object] = {}
        self.limits: list[Limits] = []
        if queue.type == "REMOTE":
            with contextlib.nullcontext(logins) if logins else remote.Logins() as held:
                self._read_remote(queue, overrides or {}, held)
        else:
            self._read_queue(queue)

    def manager(self, n: int | None, overrides: Mapping[str, Any], *, trial: bool = False) -> ClusterManager:
        """Make the queue's manager. `trial` asks for as little as the queue allows, so as not to wait long."""
        self._refuse_unknown(overrides)
        given = overlay(self._options, overrides)
        options = {name: value for name, value in given.items() if value is not None and name in self.option_types}
        if n is not None:
            options["n"] = n
        elif "n" in self.option_types and (trial or not ("n" in options or issubclass(self.kind, SSHManager))):
            cpus = whole_number("cpus", options.get("cpus"), least=0) or 1
            fewest = -(-max(limit.cores_min or 0 for limit in self.limits) // cpus)
            options["n"] = fewest or (1 if trial else None)
        if "time" not in given and "warn_before" not in options and trial:
            options |= self._default_time(TRIAL_SECONDS)
        elif "time" not in given and (not self._template or "run_time_max" in self._template.variables):
            options |= self._default_time(None)  # as in pysqa
        manager = self._build(
            options, self._variables | given, explicit=[*overrides, *(["n"] if n is not None else [])]
        )
        self.notes += limits.enforce(self.limits, manager)
        return manager

    def connection(self) -> ClusterManager:
        """A manager that only reaches the queue's scheduler, whatever the queue asks of a job."""
        options = {name: value for name, value in self._options.items() if value is not None and name != "packages"}
        return self._plain(options, explicit=[])

    @property
    def variable_names(self) -> set[str]:
        """The template's variables that are the user's to set."""
        return self._template.user_variables if self._template else set()

    def _read_queue(self, queue: Queue) -> None:
        self.kind = _manager_type(queue)
        self.option_types = option_types(self.kind)
        if issubclass(self.kind, SSHManager):  # its count is in `hosts`, which `_arguments` rewrites
            self.option_types["n"] = int
        self._template: Template | None = None
        if script := queue.setting("script"):
            from managers.queues import template  # Jinja2 takes a while to import

            if not issubclass(self.kind, BatchManager):
                raise script.mistake(f"{self.kind.__name__} submits no script, so it cannot use a template.")
            self._template = template.Template(script, queue.folder)
        self._read_settings(queue)
        if queue.type == "GENT":
            cluster = queue.setting("cluster")
            if cluster is None or not re.fullmatch(r"[\w./+-]+", cluster.text()):
                raise (cluster or queue.entry).mistake("a GENT queue needs `cluster`, the name of a cluster module.")
            swap = f"module --quiet swap cluster/{cluster.text()}"
            self._options |= {"cluster": None, "prefix": [*_as_list(self._options.get("prefix") or []), swap]}

    def _read_remote(self, queue: Queue, overrides: Mapping[str, Any], logins: remote.Logins) -> None:
        near = remote.login_options(queue)
        shell = logins.open(_for_login(queue, near, overrides))
        far = remote.far_queue(queue, shell)
        self._read_queue(far)
        if not issubclass(self.kind, BatchManager):
            raise far.kind.mistake("a REMOTE queue must lead to a batch scheduler.")
        near |= remote.far_folder(queue, shell)
        self._options |= near
        self._written = {key: value for key, value in self._written.items() if key not in near}
        self._read_settings(queue)
        self.notes += remote.unused_credentials(queue)

    def _read_settings(self, queue: Queue) -> None:
        variables = set(map(plain_key, self.variable_names))
        for key, value in (entry for layer in queue.layers for entry in layer.items()):
            if key in self.option_types:
                self._options = overlay(self._options, {key: value.option(self.option_types[key])})
                self._written[key] = value
            elif key in _OWN_KEYS and (key not in remote.KEYS or queue.type == "REMOTE"):
                if key in variables and key in limits.KEYS:
                    self._variables[key] = value.variable()
            elif key in variables:
                self._variables[key] = value.variable()
            elif key in remote.KEYS:
                self.notes.append(value.remark(f"{value.key} is ignored, since only a REMOTE queue uses it."))
            elif (ours := resource_named(key)) in self.option_types:  # ignored, it would leave the job without
                raise value.mistake(f"it would have no effect. {advice(key, [ours])}")
            elif meant := slip_for(key, [*self.option_types, *_OWN_KEYS]):
                raise value.mistake(f"unknown key. Did you mean {meant!r}?")
            else:  # pysqa allows any other key
                near = suggestion(key, [*self.option_types, *limits.KEYS, "script"])
                self.notes.append(
                    value.remark(f"{value.key} means nothing to {self.kind.__name__}, and is ignored.{near}")
                )
        memory_unit = self._template.memory_unit if self._template else None
        per_core = bool(self._template and self._template.memory_is_per_core)
        self.limits.append(Limits.of(queue, memory_unit, getattr(self.kind, "pair_unit", 1), per_core))

    def _refuse_unknown(self, overrides: Mapping[str, Any]) -> None:
        known = sorted({*self.option_types, *self.variable_names} - {"n"})
        # So that a program which asks for these runs on a laptop's queue too, where nothing hands them out.
        unscheduled = () if issubclass(self.kind, BatchManager) else _OF_A_SCHEDULER
        for name in sorted(overrides.keys() - {*known, "n", *unscheduled}):
            queue = self.queue.full_name
            raise unknown_option(f"Queue {queue!r}", name, known, f"from_queue({queue!r}, 8)")

    def _default_time(self, at_most: float | None) -> dict[str, timedelta]:
        seconds = min(filter(None, [at_most, *(limit.seconds for limit in self.limits)]), default=None)
        return {"time": timedelta(seconds=seconds)} if seconds and "time" in self.option_types else {}

    def _build(self, options: dict[str, Any], variables: Mapping[str, object], explicit: list[str]) -> ClusterManager:
        manager = self._plain(options, explicit)
        if self._template is None or not isinstance(manager, BatchManager):
            return manager
        from managers.queues.site_script import with_template

        used = self._template.variables_in(variables)
        return with_template(type(manager), self._arguments(options), self._template, used, self.limits)

    def _plain(self, options: dict[str, Any], explicit: list[str]) -> ClusterManager:
        """The manager with no template. `explicit` are the options that did not come from the file."""
        if error := self._error_with(options):
            # The option to blame is the one without which the manager no longer says that.
            for key, value in self._written.items():
                without = {name: given for name, given in options.items() if name != key}
                if key not in explicit and str(self._error_with(without)) != str(error):
                    raise value.mistake(str(error))
            raise error if explicit else self.queue.entry.mistake(str(error))
        return self.kind(**self._arguments(options))

    def _error_with(self, options: dict[str, Any]) -> Exception | None:
        try:
            self.kind(**self._arguments(options))
        except (TypeError, ValueError) as error:
            return error
        return None

    def _arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options as the manager's constructor takes them."""
        if self.queue.type == "REMOTE" and (command := remote.ssh_command(self.queue, options)):
            return options | {"ssh_command": command}
        if issubclass(self.kind, SSHManager) and "n" in options:
            rest = {name: value for name, value in options.items() if name != "n"}
            n = whole_number("the number of workers", options["n"], least=1) or 1
            return rest | {"hosts": [(str(host), count) for host, count in self.kind(**rest)._spread(n).items()]}
        return options


def _for_login(queue: Queue, near: dict[str, Any], overrides: Mapping[str, Any]) -> BatchManager:
    """A manager that serves only to log in. The far side's scheduler is not known yet, but all log in alike."""
    types, options = get_type_hints(BatchOptions), near
    for layer in queue.layers:
        options = overlay(options, {key: layer[key].option(types[key]) for key in remote.LOGIN_OPTIONS if key in layer})
    via = options["via"] or near["via"]
    options = overlay(options, {key: overrides[key] for key in remote.LOGIN_OPTIONS if key in overrides})
    options |= {"via": options["via"] or via, "ssh_command": remote.ssh_command(queue, options)}
    return SlurmManager(**options)
