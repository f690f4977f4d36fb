"""Scripts for a desk and nodes that are network namespaces. `tests.fixtures.switched` has their helpers."""

import tempfile
from pathlib import Path

from tests.fixtures.switched import Hosts

RATE = "200mbit"
"""Of every cable. All hosts share this machine's cores, which must not be what limits eight of them."""
_NODES = {"spread": 8, "kept": 2}
_COMMON = """
def make():
    return np.ones(SIZE, np.uint8)

def is_right(handle):
    return len(handle.get()) == SIZE and handle.get()[::4099].all()
"""
_SCRIPTS = {
    "spread": """
def spread_to(workers):
    handle, before, began = share(make()), traffic("desk")[1], time.monotonic()
    assert all(on_each(workers, is_right, handle))
    return time.monotonic() - began, (traffic("desk")[1] - before) * MIB / SIZE

workers = start(*sorted(PIDS.keys() - {"desk"}))
on_each(workers, np.ones, 1)
print("spread-one", spread_to(workers[:1])[0])
print("spread {} spread-sent {}".format(*spread_to(workers)))
""",
    "kept": """
holder, reader = start("n1", "n2")
handle, before = remote_keep(make, holder), traffic("desk").sum()
assert remote_call_fetch(is_right, reader, handle)
print("kept", traffic("desk").sum() - before)
""",
}
CASES = tuple(_SCRIPTS)


def measure(case, size, seconds):
    """Figures by the name of their row."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, Hosts(Path(folder)) as hosts:
        hosts.lay(_NODES[case], RATE if case == "spread" else None)
        words = hosts.run(f"SIZE = {size}{_COMMON}{_SCRIPTS[case]}", timeout=seconds).stdout.split()
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))
