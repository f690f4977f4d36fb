"""Only the coordinator's builders take the core's parts, and nothing outside the core assigns to it or to a part."""

import ast
from pathlib import Path

import pytest

from tests.coordinator.world import World

ROOT = Path(__file__).parent.parent
CORE = ROOT / "workers" / "coordinator" / "core"
FILES = [
    path
    for folder in ("coordinator", "named", "driver")
    for path in sorted((ROOT / "workers" / folder).rglob("*.py"))
    if CORE not in path.parents
]
BUILDERS = {"Coordinator.__init__", "NamedCoordinator.named_work", "_ServingCoordinator.__init__"}
PARTS = {name for name in vars(World().core) if not name.startswith("_")} - {"generation"}


def name_of(node):
    return getattr(node, "attr", getattr(node, "id", "")).lstrip("_")


def breaches(node, scope=()):
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        scope = (*scope, node.name)
    if isinstance(node, ast.Attribute):
        owner = name_of(node.value)
        takes_a_part = owner == "core" and node.attr in PARTS and ".".join(scope) not in BUILDERS
        goes_through_a_part = owner in PARTS and name_of(node) in PARTS
        assigns = owner in {"core", *PARTS} and not isinstance(node.ctx, ast.Load)
        if takes_a_part or goes_through_a_part or assigns:
            yield f"{node.lineno}: {ast.unparse(node)}"
    for child in ast.iter_child_nodes(node):
        yield from breaches(child, scope)


def test_nothing_reaches_into_the_core():
    assert FILES
    assert [f"{path}:{one}" for path in FILES for one in breaches(ast.parse(path.read_text()))] == []


@pytest.mark.parametrize(
    "source",
    [
        "self._core.placement.submit(call)",
        "self.around.core.groups[name]",
        "class Roster:\n def __init__(self, core): self._placement = core.placement",
        "class Coordinator:\n def connect(self): return self._core.membership",
        "class Coordinator:\n def __init__(self): core.reservations.is_blocked = f",
        "self._membership.last_id = 7",
        "core.generation += 1",
        "self._placement.gangs.waiting",
    ],
)
def test_the_check_finds(source):
    assert list(breaches(ast.parse(source)))
