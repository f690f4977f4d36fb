"""Every released name, parameter and flag is a promise. `python -m tests.test_public_surface` prints today's list.

A line of public_surface.txt may be added, or may gain a parameter that has a default. None may go.
"""

import argparse
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import managers
import workers
from managers.batch import BatchManager
from workers import cli

ROOT = Path(__file__).parent.parent
# Documented for authors of managers, or returned by a public function.
FURTHER = {
    "managers.batch": "BatchManager Identity Job JobInfo",
    "managers.script": "explain_exit script_command worker_script",
    "managers.shell": "Completed Process Shell open_shell",
    "workers.testing": "ManagerContract",
    "workers.client.future": "Future",
    "workers.api.handles": "Handle",
    "workers.api.roster": "WorkerInfo",
    "workers.jobs.job": "Job",
}
EXPORTED = [(module, name) for module in (workers, managers) for name in module.__all__]


def signature(function):
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<function \S+ at \w+>", "...", text)  # its address differs from run to run


def promised(owner, name):
    if issubclass(owner, BatchManager):
        return name in ("script", "resources") or name in owner.__abstractmethods__
    return not name.startswith(("_", "test_"))


def describe(path, value):
    if inspect.isfunction(value):
        yield path + signature(value)
    elif not inspect.isclass(value):
        yield path
    elif issubclass(value, enum.Enum):
        yield f"{path}: {' '.join(value.__members__)}"
    elif issubclass(value, tuple):
        yield f"{path}: {' '.join(value._fields)}"
    elif issubclass(value, BaseException):
        yield f"{path} < {value.__base__.__name__}"
    else:
        made_by_users = inspect.isfunction(value.__init__) and value.__name__ not in ("WorkerGroup", "Handle", "Future")
        yield path + (signature(value.__init__) if made_by_users and path != "workers.jobs.job.Job" else "")
        if hasattr(value, "option_types"):
            yield f"{path} options: {' '.join(sorted(value.option_types.__annotations__))}"
        inherited = vars(value.__base__) if value.__base__.__name__ == "BaseJob" else {}
        for name, member in sorted({**inherited, **vars(value)}.items()):
            member = getattr(member, "__func__", member)
            if promised(value, name) and (inspect.isfunction(member) or isinstance(member, property)):
                yield from describe(f"{path}.{name}", member)


def flags(words, parser):
    options = [" ".join(a.option_strings) or a.dest for a in parser._actions if a.dest != "help"]
    yield f"{words}: {', '.join(options)}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, subparser in action.choices.items():
                yield from flags(f"{words} {verb}", subparser)


def surface():
    further = [(import_module(module), name) for module, names in FURTHER.items() for name in names.split()]
    for module, name in EXPORTED + further:
        value = getattr(module, name)
        yield from describe(f"{module.__name__}.{name}", value)
    for verb in cli._VERBS:
        yield from flags(f"workers {verb}", cli._parser(verb)._subparsers._group_actions[0].choices[verb])


def test_the_surface_is_the_one_that_was_promised():
    assert list(surface()) == (ROOT / "tests" / "public_surface.txt").read_text().splitlines()


@pytest.mark.parametrize("module", [workers, managers])
def test_the_reference_lists_exactly_what_is_exported(module):
    section = (ROOT / "docs" / "api.md").read_text().split(f"## `{module.__name__}`")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"(?:^|, )`(\w+)[(`]", cell)} == set(module.__all__)


def test_every_exported_name_has_a_docstring():
    values = {name: getattr(module, name) for module, name in EXPORTED if name != "ANY"}
    assert [name for name, value in values.items() if not value.__doc__] == []


def test_the_troubleshooting_page_quotes_real_messages():
    files = [path for package in ("workers", "managers") for path in (ROOT / package).rglob("*.py")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text() for path in files))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    pieces = [piece.strip() for cell in cells for text in re.findall("`(.*?)`", cell) for piece in text.split("…")]
    assert pieces and [piece for piece in pieces if piece not in source] == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
