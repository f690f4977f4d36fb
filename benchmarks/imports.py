"""What each import inside a function saves a start: `python -m benchmarks.imports [--all]`.

It lists those that save next to nothing, which belong at the top of their file. Each is timed in a fork of every kind
of start that loads its file. A file that no start loads is timed after the least that a script or a worker has.
"""

import ast
import subprocess
import sys
from pathlib import Path

LEAST_MILLISECONDS = 0.5
STARTS = {
    "import": "from workers import add_workers, pmap, remote_call; from managers import LocalManager",
    "launch": "from workers import add_workers; import workers.coordinator.head_start",
    "script": "import workers.api.cluster, workers.api.group",
    "supervisor": "import workers.worker.start",
    "worker": "import workers.worker.start, workers.worker.supervisor, workers.worker.runner, workers.worker.settings",
    "runner": "import workers.worker.runner, workers.worker.settings",
    "command": "import workers.cli",
    "janitor": "import managers.janitor",
}
NOT_EVERYWHERE = {"fcntl", "resource", "termios", "tty", "pwd", "grp", "msvcrt", "_winapi", "ctypes", "ssl"}
"""Some systems or builds of Python lack these, as any machine may lack a package that is not required."""
OWN = {"workers", "managers", "asyncssh", "cloudpickle", "cryptography", "msgpack", "packaging", "tqdm"}
OWN |= {"ifaddr", "jinja2", "rich", "threadpoolctl", "yaml"}
TIMER = """
import importlib, os, sys, time
for module, line, statement, is_elsewhere in eval(sys.stdin.read()):
    if (module in sys.modules or is_elsewhere) and not os.fork():
        try:
            importlib.import_module(module)
            began = time.process_time()
            exec(statement, {})
            print(module, line, (time.process_time() - began) * 1000, flush=True)
        finally:
            os._exit(0)
    elif module in sys.modules or is_elsewhere:
        os.wait()
"""


def deferred():
    """Each one's module, line and statement."""
    for path in sorted([*Path("workers").rglob("*.py"), *Path("managers").rglob("*.py")]):
        module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        nodes = ast.walk(ast.parse(path.read_text()))
        functions = [one for one in nodes if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)]
        for node in {one for f in functions for one in ast.walk(f) if isinstance(one, ast.Import | ast.ImportFrom)}:
            package = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
            if package in OWN or package in sys.stdlib_module_names - NOT_EVERYWHERE:
                yield module, node.lineno, ast.unparse(node)


def timed(start, imports, *, loads_them):
    asked = repr([(*one, loads_them) for one in imports])
    argv = [sys.executable, "-c", f"{start}\n{TIMER}"]
    lines = subprocess.run(argv, input=asked, capture_output=True, text=True, check=True).stdout.splitlines()
    return {(module, int(line)): float(time) for module, line, time in map(str.split, lines)}


def main():
    imports, saved = sorted(deferred()), {}
    for start in STARTS.values():
        for place, time in timed(start, imports, loads_them=False).items():
            saved[place] = max(time, saved.get(place, 0))
    saved |= timed("import workers.client.base", [one for one in imports if one[:2] not in saved], loads_them=True)
    needless = [one for one in imports if saved.get(one[:2], LEAST_MILLISECONDS) < LEAST_MILLISECONDS]
    for module, line, statement in imports if "--all" in sys.argv else needless:
        print(f"{saved.get((module, line), float('nan')):7.1f} ms  {module}:{line}  {statement}")
    print(f"{len(needless)} of {len(imports)} save less than {LEAST_MILLISECONDS} ms.")


if __name__ == "__main__":
    main()
