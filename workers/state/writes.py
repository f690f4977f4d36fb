"""What `everywhere` has written into a worker's modules. It stays for its script, until that writes it too."""

from collections.abc import Callable, Collection
from typing import Any

from workers.serialize.by_value import Write
from workers.serialize.homes import Absent, Path
from workers.state import contents
from workers.state.manifest import Table

ANY_SCRIPT = 0
"""Its writes are those of imports that only workers have made."""
Observed = dict[Path, tuple[Any, int]]


class Writes:
    def __init__(self) -> None:
        self._by_script: dict[int, dict[str, dict[Path, Write]]] = {}

    def note(self, script: int, module: str, path: Path, write: Write) -> None:
        writes = self._by_script.setdefault(script, {}).setdefault(module, {})
        for below in [one for one in writes if one[: len(path)] == path]:
            del writes[below]
        writes[path] = write

    def forget(self, states: Collection[int]) -> None:
        for modules in self._by_script.values():
            for name, writes in modules.items():
                modules[name] = {path: write for path, write in writes.items() if write.state not in states}

    def own(self, script: int, module: str) -> dict[Path, Write]:
        return self._by_script.get(script, {}).get(module, {})

    def seen_by(self, script: int, module: str) -> dict[Path, Write]:
        return self.own(ANY_SCRIPT, module) | self.own(script, module)

    def ids_held(self, module: str) -> set[int]:
        """Of the objects that any script's writes hold."""
        return {id(write.value) for script in self._by_script for write in self.own(script, module).values()}

    def globals_in_force(self, script: int, table_of: Callable[[str], Table | None]) -> dict[str, dict[str, Any]]:
        """By module and name, those that the script has not written since."""
        found: dict[str, dict[str, Any]] = {}
        for module in self._by_script.get(script, ()):
            entries = table.entries if (table := table_of(module)) else {}
            for path, write in self.seen_by(script, module).items():
                is_later = write.clock >= getattr(entries.get(path), "written_at", 0)
                if len(path) == 1 and write.value is not Absent and is_later:
                    found.setdefault(module, {})[str(path[0])] = write.value
        return found


def differences(before: Observed, after: Observed) -> dict[Path, Any]:
    pairs = ((path, before.get(path, (Absent, 0)), after.get(path, (Absent, 0))) for path in before | after)
    return {path: now[0] for path, then, now in pairs if not contents.is_same(then[0], now[0]) or then[1] != now[1]}
