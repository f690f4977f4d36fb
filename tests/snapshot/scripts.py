"""Random but ordinary scripts, each with a small project. `python -m tests.snapshot.scripts SEED` prints one.

A script defines things, changes them, and in between prints what calls give. It never looks at what a call has
assigned without assigning that itself first, so it must print the same with `map` as with workers.
"""

import random
import sys
import textwrap
from typing import NamedTuple

HEADER = "import collections, dataclasses, decimal, enum, functools, os, random, sys, types, typing\n"
VALUES = ["0", "1", "2", "7", "1.0", "2.5", "True", "'a'", "'b'", "None", "(1, 2)", "decimal.Decimal(2)"]
MODULES = ("first", "second", "third")
SCRATCH = "LEVEL = ASSIGNED = 0\ndef assign(value):\n    global ASSIGNED\n    ASSIGNED = value\n    return value\n"
CALLING = """
if os.environ["PLACE"] == "serial":
    each = lambda f, items: list(map(f, items))
    later = lambda f, item: functools.partial(lambda value: value, f(item))
elif os.environ["PLACE"] == "job":
    registry, manager = workers.Registry(os.path.abspath("runs")), managers.LocalManager(1)
    each = lambda f, items: registry.map(manager, f, items, chunk_size=9).result()
    later = lambda f, item: registry.submit(manager, f, item).result
else:
    if os.environ["PLACE"] == "named":
        cluster = workers.attach("shared")
    workers.add_workers(2, name="both")
    each = workers.pmap
    later = lambda f, item: workers.remote_call(f, workers.ANY, item).result
waiting = []

def show(label, result):
    try:
        print(label, result())
    except Exception as error:
        if not any(reason in str(error) for reason in REFUSALS):
            raise
        print(label, "refused")

def run_the_other_script():
    if os.environ["PLACE"] == "named" and os.path.exists("other"):
        env = {name: value for name, value in os.environ.items() if name != "LEVEL"}
        subprocess.run([sys.executable, "script.py"], cwd="other", env=env, stdout=open("other/printed", "w"))
"""
REFUSALS = ["cannot be used on a worker"]
"""Only a script that reloads may get one."""


class Thing(NamedTuple):
    """In each text, `{0}` is its name as the place of use spells it, `{1}` a value, and `{2}` a use of another."""

    definition: str
    use: str
    changes: tuple[str, ...]


THINGS = [
    Thing("{0} = {1}", "{0}", ("{0} = {1}",)),
    Thing("{0} = [{1}]", "list({0})", ("{0}.append({1})", "{0}[0] = {1}", "{0}.reverse()", "{0} = [{1}]")),
    Thing("{0} = {{1}}", "sorted({0})", ("{0}.add(len({0}) + 1)", "{0}.discard(1)")),
    Thing(
        "{0} = {{'k': {1}, 'in': {{'n': [0]}}}}",
        "repr({0})",
        ("{0}['k'] = {1}", "{0}.pop('k', 0)",
         "{0}['in']['n'].append({1})", "{0}[{1}] = 1", "{0}['in'] = {{'n': [{1}]}}"),
    ),
    Thing("{0} = collections.defaultdict(list)", "dict({0})", ("{0}['k'].append({1})", "{0}.clear()")),
    Thing("{0} = collections.Counter('aab')", "dict({0})", ("{0}['a'] += 1", "{0}.update('xy')")),
    Thing("{0} = collections.deque([1], 2)", "repr({0})", ("{0}.append({1})",)),
    Thing("{0} = bytearray(2)", "bytes({0})", ("{0}[0] += 1",)),
    Thing("{0} = ([{1}], 2)", "repr({0})", ("{0}[0].append({1})",)),
    Thing("{0} = types.SimpleNamespace(a={1})", "repr({0})", ("{0}.a = {1}", "{0}.b = [{1}]", "vars({0}).pop('a', 0)")),
    Thing("{0} = object()", "(lambda given={0}: given is {0})()", ("{0} = object()",)),
    Thing("def {0}(x={1}):\n    return x, {2}", "{0}()", ("{0} = lambda: ({1},)",)),
    Thing("def {0}(*, x=[]):\n    return list(x), {2}", "{0}()", ("{0}.__kwdefaults__['x'].append({1})",)),
    Thing("def {0}():\n    return {0}.level, {2}\n{0}.level = {1}", "{0}()", ("{0}.level = {1}",)),
    Thing(
        "def make_{0}(held):\n    def get():\n        return held, {2}\n    def put(new):\n        nonlocal held\n"
        "        held = new\n    return get, put\n{0}, {0}_put = make_{0}({1})",
        "{0}()",
        ("{0}_put({1})",),
    ),
    Thing(
        "def twice_{0}(f):\n    @functools.wraps(f)\n    def wrapper():\n        return f(), {1}\n    return wrapper\n"
        "@twice_{0}\ndef {0}():\n    return {2}",
        "{0}()",
        (),
    ),
    Thing("{0} = functools.partial(lambda a, b: (a, b, {2}), 1, b={1})", "{0}()", ("{0}.keywords['b'] = {1}",)),
    Thing("@functools.cache\ndef {0}():\n    return {1}", "{0}()", ()),
    Thing(
        "{0}_level = {1}\n@functools.cache\ndef {0}():\n    return {0}_level",
        "{0}()",
        ("{0}_level = {1}; {0}.cache_clear()",),
    ),
    Thing(
        "{0}_level, {0}_table = {1}, None\ndef {0}():\n    global {0}_table\n    if {0}_table is None:\n"
        "        {0}_table = [{0}_level]\n    return {0}_table",
        "{0}()",
        ("{0}_level, {0}_table = {1}, None",),
    ),
    Thing("{0} = [random.random()]", "list({0})", ("{0}.append({1})",)),
    Thing("{0} = random.random()", "{0}", ("{0} = {1}",)),
    Thing(
        "@functools.singledispatch\ndef {0}(x):\n    return {2}\n@{0}.register\ndef _(x: int):\n    return {1}",
        "({0}(1), {0}(''))",
        (),
    ),
    Thing(
        "class {0}:\n    level = {1}\n    items = []\n    @property\n    def both(self):\n"
        "        return getattr(self, 'level', 0), list(self.items), {2}",
        "{0}().both",
        ("{0}.level = {1}", "{0}.items.append({1})", "{0}.level = 0; del {0}.level",
         "{0}.both = property(lambda s: {1})"),
    ),
    Thing(
        "class Base_{0}:\n    level = {1}\n    @classmethod\n    def get(cls):\n        return cls.level, {2}\n"
        "class {0}(Base_{0}):\n    @classmethod\n    def get(cls):\n        return super().get()",
        "{0}.get()",
        ("{0}.level = {1}", "{0}.__base__.level = {1}"),
    ),
    Thing(
        "@dataclasses.dataclass\nclass Of_{0}:\n    a: object = {1}\n"
        "    b: list = dataclasses.field(default_factory=list)\n"
        "{0} = Of_{0}()",
        "dataclasses.asdict({0})",
        ("{0}.a = {1}", "{0}.b.append({1})", "{0} = dataclasses.replace({0}, a={1})"),
    ),
    Thing("class Of_{0}:\n    __slots__ = ('a',)\n{0} = Of_{0}()\n{0}.a = {1}", "{0}.a", ("{0}.a = {1}",)),
    Thing("class Of_{0}(typing.NamedTuple):\n    a: object\n{0} = Of_{0}({1})", "repr({0})",
          ("{0} = {0}._replace(a={1})",)),
    Thing(
        "class Of_{0}(enum.Enum):\n    A = 1\n    B = 2\n    def get(self):\n        return self is type(self).A, {2}\n"
        "{0} = Of_{0}.A",
        "({0}.name, {0}.get())",
        ("{0} = type({0})(3 - {0}.value)",),
    ),
    Thing("{0} = os.environ.get('LEVEL')", "({0}, os.environ.get('LEVEL'))", ("os.environ['LEVEL'] = str({1})",)),
    Thing("{0} = decimal.Decimal(1) / 3", "({0}, decimal.Decimal(2) / 3)", ("decimal.getcontext().prec += 1",)),
    Thing("{0} = sys.argv[1:]", "({0}, sys.argv[1:])", ("sys.argv.append(str({1}))",)),
]  # fmt: skip


class Writer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._assigned = 0
        self._things = []
        """Each with its module and its name."""

    def project(self, steps, *, reloads=False):
        """The files, by name."""
        files, lines = {}, ["import importlib, subprocess, managers, workers", f"REFUSALS = {REFUSALS}"]
        lines += ["random.seed(0)", "sys.dont_write_bytecode = True"]
        for module in MODULES:
            imports = "".join(f"import {name.removesuffix('.py')}\n" for name in files)
            files[f"{module}.py"] = HEADER + imports + SCRATCH + "\n".join(self._define(module) for _ in range(4))
            lines.append(f"import {module}")
            lines += [self._change() for _ in range(self._random.randrange(3))]
        lines.append(CALLING)
        moves = [lambda: self._define("__main__"), self._change, self._change, self._call, self._call]
        moves = moves * 2 + [self._change_and_undo, self._assign_in_calls] + [self._reload] * reloads
        for step in range(steps):
            lines += [self._random.choice(moves)()] + ["run_the_other_script()"] * (step == steps // 2)
        lines.append("for label, result in waiting:\n    show(label, result)")
        return files | {"script.py": HEADER + "\n".join(lines) + "\n"}

    def _define(self, module):
        thing, name = self._random.choice(THINGS), f"t{len(self._things)}"
        if self._things and self._random.random() < 0.15:  # as `from module import name` does
            home, other, thing = self._random.choice(self._things)
            thing = thing._replace(changes=tuple(change for change in thing.changes if "{0}_" not in change))
            # After a reload nothing could clear the old cache, and what a call had left in it would show.
            form = "{} = lambda: {}()" if thing.definition.startswith("{0}_level =") else "{} = {}"
            text = form.format(name, _spelled(home, other, module))
        else:
            text = thing.definition.format(name, self._random.choice(VALUES), self._use(module))
        self._things.append((module, name, thing))
        return text

    def _use(self, within):
        if not self._things:
            return "0"
        module, name, thing = self._random.choice(self._things)
        return thing.use.format(_spelled(module, name, within))

    def _change(self):
        module, name, thing = self._random.choice(self._things)
        change = self._random.choice(thing.changes or ("pass",))
        return change.format(_spelled(module, name, "__main__"), self._random.choice(VALUES))

    def _change_and_undo(self):
        name = f"{self._random.choice(MODULES)}.LEVEL"
        look = f"waiting.append(('level', later(lambda n: {name}, 0)))"
        return f"before = {name}\n{name} = {self._random.choice(VALUES)}\n{look}\n{name} = before\n{look}"

    def _assign_in_calls(self):
        module, self._assigned = self._random.choice(MODULES), self._assigned + 1
        return (
            f"each({module}.assign, range(4))\n{module}.assign(-{self._assigned})\n"
            f"show('assigned', lambda: each(lambda n: {module}.ASSIGNED, range(4)))"
        )

    def _reload(self):
        module = self._random.choice(MODULES)
        edit = f"\nLEVEL = {self._random.choice(VALUES)}"
        return f"with open('{module}.py', 'a') as file:\n    file.write({edit!r})\nimportlib.reload({module})"

    def _call(self):
        uses = ", ".join(self._use("__main__") for _ in range(3))
        function, label = f"lambda n: repr((n, {uses}))", repr(uses)
        if self._random.random() < 0.5:
            return f"show({label}, lambda: each({function}, range(3)))"
        return f"waiting.append(({label}, later({function}, 0)))"


def _spelled(module, name, within):
    return name if module == within else f"{module}.{name}"


if __name__ == "__main__":
    for file, text in Writer(int(sys.argv[1])).project(60).items():
        print(f"# {file}", textwrap.indent(text, "    "), sep="\n")
