"""An index in a folder, and a home that has no settings and no environments."""

import os
import sys
import zipfile
from pathlib import Path

import pytest


class Index:
    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()

    def add(self, name, version, *requires, tag="py3-none-any", files=None):
        """A wheel whose module has `VERSION`."""
        (page := self.folder / name).mkdir(parents=True, exist_ok=True)
        info = f"{name}-{version}.dist-info"
        contents = {
            f"{name}.py": f"VERSION = {version!r}\n",
            f"{info}/METADATA": metadata(name, version, requires),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
            **(files or {}),
        }
        with zipfile.ZipFile(page / f"{name}-{version}-{tag}.whl", "w") as wheel:
            for path, text in contents.items():
                wheel.writestr(path, text)
            wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"]))
        (page / "index.html").write_text("".join(f'<a href="{one.name}">{one.name}</a>' for one in page.glob("*.whl")))


def metadata(name, version, requires=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {one}" for one in requires)]) + "\n"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Has alpha 1.0 and 2.0, and beta, which needs alpha. Only a pip.conf says where it is, as on most clusters."""
    made = Index(tmp_path / "index")
    made.add("alpha", "1.0")
    made.add("alpha", "2.0")
    made.add("beta", "1.0", "alpha")
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {made.url}\nextra-index-url =\nfind-links =\n")
    made.environments = tmp_path / "cache" / "hpc-workers" / "environments"
    made.env = {
        "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "UV_PYTHON_DOWNLOADS": "never",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made
