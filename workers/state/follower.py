"""The side of a runner or a job: bringing this process to the state in which a call was made."""

import contextlib
import functools
import importlib
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from workers.errors import PayloadError
from workers.observe import reports
from workers.protocol.parcel import Parcel, Payload, private_copy
from workers.serialize import functions, homes, pickling, streams
from workers.shipping import hooks
from workers.state import description, filters, log_handlers
from workers.state.description import NO_ROOM, Description, Reference, Scope
from workers.state.settings import TOPICS
from workers.state.topics import FollowedEnvironment, FollowedFolder, FollowedTopic

if TYPE_CHECKING:
    from workers.state.copies import ModuleCopy

_NO_CHANGES = Scope({})
_LIBRARIES = {topic.module for topic in TOPICS.values()}


class Follower:
    def __init__(
        self,
        fetch: Callable[[int], Payload | None],
        at_launch: Reference,
        *,
        fixed_variables: Collection[str],
        fixed_folder: bool,
    ) -> None:
        """`fetch` gives a part by its number. What is fixed, the manager has set for this process."""
        self._fetch = fetch
        self.import_states: dict[str, int] = {}
        """Filled by the finder: the project's modules, each with the state in which the driver imported it, or 0."""
        self.on_switch: Callable[[], object] = lambda: None
        """Called when a name has come to mean another module."""
        self._described = functools.lru_cache(256)(lambda reference: pickle.loads(self._payload(reference).parts[0]))
        environment = FollowedEnvironment(self._load, fixed_variables)
        self._topics = {name: FollowedTopic(name, self._load) for name in TOPICS}
        self._topics |= {"environment": environment, "folder": FollowedFolder(self._load, fixed=fixed_folder)}
        self._copies: dict[str, ModuleCopy] = {}
        self._origins: dict[str, int] = {}
        self._set_aside: dict[tuple[str, int], ModuleCopy] = {}
        self._registered: set[str] = set()
        self._modules_loaded = 0
        self._cleared: set[object] = set()
        """Functions that reach none of the values in doubt."""
        self.has_doubts = False
        self._stack: list[Description] = [self._described(at_launch)]
        """The call's state, and that of each import that is going on."""
        self._apply(quiet=True)
        environment.at_launch = False
        hooks.watch(self._matters, self._importing)

    @property
    def modules(self) -> list[types.ModuleType]:
        """Those of the project, the last to be imported first."""
        return [copy.module for copy in reversed(self._copies.values())]

    def follow(self, number: int) -> None:
        self._stack[0] = self._described(number)
        self._switch_modules()
        self._note_own()
        self._apply()
        self._modules_loaded = 0

    def catch_up(self) -> None:
        """After a call has been loaded, which may have imported."""
        if self._modules_loaded != len(sys.modules):
            self._import_registrars()
            filters.restore_order()
            self._modules_loaded = len(sys.modules)

    def origin_of(self, name: str) -> tuple[Any, bytes] | None:
        """The location and source of a module that has taken an earlier one's name."""
        origin = self._stack[0].origins.get(name)
        return origin and (origin.location, bytes(self._payload(origin.source).parts[0]))

    def report_doubts(self, f: Any, arguments: Any) -> None:
        """After a call, which may itself have set what did not follow."""
        from workers.shipping.reach import reach

        key = getattr(f, "__code__", None) if not getattr(f, "__module__", "").startswith("workers.") else None
        if key is not None and key in self._cleared:
            return
        names = {use.name.partition(".")[0] for use in reach([f, arguments])} | {type(f).__name__}
        for copy in self._copies.values():
            for path, doubt in list(copy.doubts.items()):
                if not (differs := copy.differs(path)) or (path[0] in names and doubt.unless_reached not in names):
                    text = f"{homes.describe(copy.module, path)} is not on the workers as in the script"
                    if differs and NO_ROOM in doubt.why:
                        raise PayloadError(f"{text}: {doubt.why}")
                    del copy.doubts[path]
                    if differs:
                        reports.notice(copy.module.__name__, f"{text}: {doubt.why}")
        self._cleared.add(key)
        self.has_doubts = any(copy.doubts for copy in self._copies.values())

    def missing_plug_ins(self, error: BaseException) -> list[str]:
        """Modules that the script imported for no visible reason, and that build on a package in the traceback."""
        frames, packages = error.__traceback__, set()
        while frames is not None:
            packages.add(str(frames.tb_frame.f_globals.get("__name__")).partition(".")[0])
            frames = frames.tb_next
        unused = self._stack[0].unused.items()
        related = (name for name, bases in unused if bases & packages - {"workers"} or type(error) is LookupError)
        return [name for name in related if name not in sys.modules]

    def _payload(self, reference: Reference) -> Parcel:
        payload = reference if isinstance(reference, bytes) else self._fetch(reference)
        if payload is None:
            raise LookupError("the driver no longer has it")
        return Parcel([memoryview(payload)]) if isinstance(payload, bytes) else payload

    def _load(self, reference: Reference) -> Any:
        return pickling.loads(private_copy(self._payload(reference)))

    def _scope(self, scopes: dict[str, tuple[int, Reference]], name: str) -> tuple[int, Scope]:
        if name not in scopes:
            return 0, _NO_CHANGES
        return scopes[name][0], self._described(scopes[name][1])

    def _note_own(self) -> None:
        for name, copy in self._copies.items():
            if name in self._stack[0].modules:
                copy.note_own(self._scope(self._stack[0].modules, name)[1])

    def _apply(self, *, quiet: bool = False, again: bool = False) -> None:
        """`again` also rewrites what an import may have overwritten."""
        state, importing = self._stack[-1], len(self._stack) > 1
        log_handlers.drivers_destinations = self._stack[0].destinations
        for name, topic in self._topics.items():
            if topic.scope_number != state.settings.get(name, (0,))[0] and _is_loaded(topic.topic.module):
                try:
                    topic.follow(*self._scope(state.settings, name), quiet=quiet or importing)
                except LookupError:  # a job's variables can be read only by the user who submitted it
                    reports.notice(name, f"the script's {name} settings cannot be read here, so they do not follow.")
        for name, copy in list(self._copies.items()):
            if again or copy.scope_number != state.modules.get(name, (0,))[0]:
                number, scope = self._scope(state.modules, name)
                try:
                    copy.follow(number, scope)
                except Exception as error:
                    if not importing:  # where a value may come from a module that is only half there
                        copy.give_up(number, scope, error)
                if copy.doubts:
                    self.has_doubts = True
                    self._cleared.clear()

    def _switch_modules(self) -> None:
        """Two files that were loaded by path under one name take turns in `sys.modules`."""
        origins = {name: origin.number for name, origin in self._stack[0].origins.items()}
        for name in origins.keys() | self._origins.keys():
            if (wanted := origins.get(name, 0)) != (present := self._origins.get(name, 0)):
                sys.modules.pop(name, None)
                if name in self._copies:
                    self._set_aside[name, present] = self._copies.pop(name)
                if (copy := self._set_aside.pop((name, wanted), None)) is not None:
                    sys.modules[name], self._copies[name] = copy.module, copy
                functions.forget_all()
                self.on_switch()
        self._origins = origins

    def _import_registrars(self) -> None:
        while due := [
            name
            for name, others in self._stack[0].registrars.items()
            if name not in self._registered and any(map(_is_loaded, others))
        ]:
            self._registered.update(due)
            for name in due:
                with contextlib.suppress(Exception, SystemExit):  # the call may not need it; if it does, it is named
                    importlib.import_module(name)

    def _matters(self, name: str) -> bool:
        registrars = self._stack[0].registrars.values()
        return name in self.import_states or name in _LIBRARIES or any(name in others for others in registrars)

    @contextlib.contextmanager
    def _importing(self, module: types.ModuleType) -> Iterator[None]:
        name, outermost = module.__name__, len(self._stack) == 1
        # The working folder and the environment belong to the whole process, so a thread must not switch them.
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._copies.pop(name, None)
        with contextlib.ExitStack() as afterwards:
            if name in self.import_states and on_main_thread:
                if outermost:
                    self._note_own()
                    for topic in self._topics.values():
                        if topic.scope_number and topic.name != "warnings":
                            afterwards.enter_context(topic.kept())
                afterwards.callback(self._apply, again=outermost)
                then = self.import_states[name]
                self._stack.append(self._described(then) if then else self._stack[-1])
                afterwards.callback(self._stack.pop)
                self._apply()
            before = streams.global_fingerprints() if name in self.import_states else {}
            yield
            _finishing.add(name)
            if name in self.import_states:
                # Here, so that a worker starts sooner.
                from workers.state import source
                from workers.state.copies import ModuleCopy

                self._copies[name] = copy = ModuleCopy(module, self._load)
                description.followed[name] = copy.changed_paths
                if b"seed(" in source.text_of(module):
                    streams.watch_global_ones(before, name)
        try:
            self._apply()
            if outermost:
                self._import_registrars()
                filters.restore_order()
        finally:
            _finishing.discard(name)


_finishing: set[str] = set()
"""Modules whose code has run, while Python still counts them as being imported."""


def _is_loaded(name: str) -> bool:
    spec = homes.members(sys.modules.get(name)).get("__spec__")
    return name in sys.modules and (name in _finishing or not getattr(spec, "_initializing", False))
