import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Where the managers keep logs and secrets."""
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path
