"""Every module in tests/fixtures is a plugin, so that each real system keeps its fixtures in a file of its own."""

from pathlib import Path

import pytest

from workers import cpython

pytest_plugins = [f"tests.fixtures.{path.stem}" for path in sorted(Path(__file__).parent.glob("fixtures/[!_]*.py"))]


@pytest.fixture(autouse=True)
def unseeded():
    """Hypothesis leaves `random` looking seeded, and the stored results of a script that seeds depend on that."""
    cpython.watch_seeding_of_random()
