"""Every module in tests/fixtures is a plugin, so that each real system keeps its fixtures in a file of its own."""

from pathlib import Path

pytest_plugins = [f"tests.fixtures.{path.stem}" for path in sorted(Path(__file__).parent.glob("fixtures/[!_]*.py"))]
