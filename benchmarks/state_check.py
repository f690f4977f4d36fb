"""What it costs a call to check that the script's state is unchanged: `python -m benchmarks.state_check`."""

import importlib
import pathlib
import statistics
import sys
import tempfile
import time

from workers import ANY, Cluster, remote_call, remote_call_fetch

ROUNDS, BURST, TRIPS = 15, 10_000, 1000
MODULE = "".join(f"SIZE_{n} = {n}\ndef step_{n}(x, by={n}):\n    return x + by\n" for n in range(20)) + "".join(
    f"class Part{n}:\n    scale = {n}\n    def run(self):\n        pass\n" for n in range(3)
)


def unchecked(value):
    return value


def checked(value):
    """It names a module, and so may depend on the state."""
    return sys and value


def burst(f):
    return BURST, [future.result() for future in [remote_call(f, ANY, n) for n in range(BURST)]]


def round_trips(f):
    return TRIPS, [remote_call_fetch(f, ANY, n) for n in range(TRIPS)]


def microseconds(work, f):
    began = time.perf_counter()
    count, results = work(f)
    seconds = time.perf_counter() - began
    assert results == list(range(count))
    return 1e6 * seconds / count


def main():
    with tempfile.TemporaryDirectory() as folder, Cluster(listen="127.0.0.1") as cluster:
        sys.path.insert(0, folder)
        cluster.add_workers(2)
        for modules in (1, 100):
            for number in range(modules):
                pathlib.Path(folder, f"part{number}.py").write_text(MODULE)
                importlib.invalidate_caches()
                importlib.import_module(f"part{number}")
            for work in (round_trips, burst):
                rounds = [(microseconds(work, unchecked), microseconds(work, checked)) for _ in range(ROUNDS)]
                without, with_check = map(statistics.median, zip(*rounds, strict=True))
                print(f"{modules:3} modules, {work.__name__}: {without:.0f} us, checked {with_check:.0f} us")


if __name__ == "__main__":
    main()
