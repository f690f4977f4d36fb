"""A registry's folder, on this machine or behind SSH. Paths are relative to it."""

import base64
import io
import pickle
import pkgutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

from workers.errors import WorkersError
from workers.evidence import files as input_files
from workers.jobs import files

if TYPE_CHECKING:
    from managers.shell import Shell

_TRANSFER_TIMEOUT = 3600
_PROTOCOL = 4
_SERVE = f"""import base64, pickle, sys
source, name, arguments = pickle.loads(base64.b64decode(sys.stdin.buffer.read()))
module = {{}}
exec(source, module)
try:
    answer = module[name](*arguments)
except OSError as error:
    answer = error
sys.stdout.buffer.write(base64.b64encode(pickle.dumps(answer, {_PROTOCOL})))"""


def _module_of(operation: str) -> ModuleType:
    return input_files if operation == "changes" else files


class RegistryFolder:
    """A registry's folder on this machine, with the operations of `files`. They raise WorkersError."""

    def __init__(self, path: str) -> None:
        self._given = files.resolve(path)

    @cached_property
    def root(self) -> str:
        return self._given

    def __str__(self) -> str:
        return self.root

    def path(self, relative: str) -> str:
        return f"{self.root}/{relative}"

    def names(self, folder: str) -> list[str]:
        return list(self._do("names", self.path(folder)))

    def jobs(self, only: str | None = None) -> dict[str, str]:
        return dict(self._do("jobs", self.path("jobs"), only))

    @cached_property
    def user(self) -> int:
        """The id of the user who owns what is written."""
        return int(self._do("user"))

    def read(self, path: str, offset: int = 0, size: int = -1) -> bytes | None:
        return self.read_all([(path, offset, size)])[0]

    def open(self, path: str) -> IO[bytes]:
        """Open a file, so that a little of a large one can be read without the rest."""
        try:
            return open(self.path(path), "rb")
        except OSError as error:
            raise WorkersError(f"The registry {self} cannot be used: {error}") from error

    def read_all(self, pieces: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        return list(self._do("read", [(self.path(path), offset, size) for path, offset, size in pieces]))

    def gather(self, folders: list[str], endings: tuple[str, ...], known: dict[str, bytes]) -> dict[str, bytes | None]:
        return dict(self._do("gather", self.root, folders, endings, known))

    def changes(self, facts: Sequence[Sequence[Any]], working_folder: str) -> list[bytes | None]:
        """Run `workers.evidence.files.changes` on the machine that has the registry."""
        return list(self._do("changes", [(int(kind), *rest) for kind, *rest in facts], working_folder))

    def write(self, path: str, data: bytes) -> None:
        self._do("write", self.path(path), data)

    def publish(self, folder: str, contents: Mapping[str, bytes], *, private: bool = True) -> bool:
        return bool(self._do("publish", self.path(folder), dict(contents), private))

    def extend(self, pieces: Sequence[tuple[str, int, bytes, str]]) -> None:
        if pieces:
            self._do(
                "extend", [(self.path(path), at, data, final and self.path(final)) for path, at, data, final in pieces]
            )

    def unlink(self, paths: Sequence[str]) -> None:
        if paths:
            self._do("unlink", list(map(self.path, paths)))

    def create(self, folder: str) -> None:
        self._do("create", self.path(folder))

    def remove(self, folder: str) -> None:
        self._do("remove", self.path(folder))

    def close(self) -> None:
        """Does nothing: a local folder has no SSH connection to close."""

    def _do(self, operation: str, *arguments: object) -> Any:
        try:
            return self._call(operation, arguments)
        except OSError as error:
            raise WorkersError(f"The registry {self} cannot be used: {error}") from error

    def _call(self, operation: str, arguments: tuple[object, ...]) -> Any:
        return getattr(_module_of(operation), operation)(*arguments)


class RemoteRegistryFolder(RegistryFolder):
    def __init__(self, path: str, login: Mapping[str, Any]) -> None:
        self._given, self._login = path, login
        self._shell: Shell | None = None

    @cached_property
    def root(self) -> str:
        return str(self._do("resolve", self._given))

    def __str__(self) -> str:
        return f"{self._login['via']}:{vars(self).get('root', self._given)}"

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.read(path) or b"")

    def close(self) -> None:
        shell, self._shell = self._shell, None
        if shell is not None:
            shell.close()

    def _call(self, operation: str, arguments: tuple[object, ...]) -> Any:
        from managers.launch import ManagerError
        from managers.shell import LoginLost

        source = pkgutil.get_data(_module_of(operation).__package__ or "", "files.py")
        request = base64.b64encode(pickle.dumps((source, operation, arguments), _PROTOCOL)).decode()
        try:
            try:
                answer = self._ask(request)
            except LoginLost:  # a laptop that slept while it waited
                self.close()
                if operation in ("publish", "remove", "extend"):  # these may have worked
                    raise
                answer = self._ask(request)
        except ManagerError as error:
            raise WorkersError(f"The registry {self} cannot be reached: {error}") from error
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _ask(self, request: str) -> object:
        from managers.remote.bootstrap import any_python
        from managers.shell import open_shell

        login = self._login
        if self._shell is None:
            self._shell = open_shell(login["via"], config=login["ssh_config"], ssh_command=login["ssh_command"])
        done = self._shell.run(any_python(program=_SERVE), stdin=request, timeout=_TRANSFER_TIMEOUT)
        if done.code != 0:
            return OSError(done.stderr.strip() or "it did not answer in time")
        return pickle.loads(base64.b64decode(done.stdout))
