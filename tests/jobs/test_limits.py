"""A map with too many items is refused before it fills the memory, and stores nothing."""

import itertools
import sys

import pytest

from managers import LocalManager
from tests.jobs.support import PATIENCE
from tests.support import require, run_script

ONE = LocalManager(1)


@pytest.mark.parametrize("length", [10_000_001, 10**30])
def test_a_long_sequence_is_refused_at_once(registry, length):
    with pytest.raises(ValueError, match="at most 10,000,000"):
        registry.map(ONE, abs, range(length))
    assert not registry.folder.exists()


@pytest.mark.slow
def test_an_endless_iterator_is_refused(registry):
    with pytest.raises(ValueError, match="from an iterator at most 1,000,000"):
        registry.map(ONE, pow, (n for n in itertools.count()), range(10**12))
    assert not registry.folder.exists()


@pytest.mark.slow
def test_the_shortest_iterable_ends_the_map(registry):
    assert registry.map(ONE, pow, itertools.count(2), [2, 3], range(10**30)[5:]).result(PATIENCE) == [4, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "told"), [(1 << 30, "ran out of memory after"), (8 << 30, "pass a list.")])
def test_endless_large_items_are_refused(tmp_path, cap, told):
    require(sys.platform == "linux", "needs a limit on the address space")
    source = f"""
        import itertools, resource, managers, workers
        resource.setrlimit(resource.RLIMIT_AS, ({cap}, {cap}))
        workers.Registry("runs").map(managers.LocalManager(1), len, ("x" * (n + 10**6) for n in itertools.count()))
    """
    last = run_script(tmp_path, source, check=False).stderr.splitlines()[-1]
    assert last.startswith("ValueError: Nothing was submitted") and told in last
    assert ("ran out" in last) == ("ran out" in told) and not (tmp_path / "runs").exists()
