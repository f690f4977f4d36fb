"""With `packages=`, workers get the user's own packages as they are now, and never an index's namesake."""

import functools
import http.server
import importlib
import os
import shutil
import subprocess
import sys
import threading

import pytest

from managers import LocalManager, SSHManager
from tests.fixtures.far import write_files
from tests.fixtures.index import Index, metadata
from tests.managers.packages.test_packages import said
from tests.support import require
from workers import LaunchError, add_workers, remote_call_fetch

WHEEL = "mine/mine-1.0-py3-none-any.whl"
BACKEND = """
    import zipfile

    def build_wheel(folder, *_, **__):
        with zipfile.ZipFile(f"{folder}/mine-1.0-py3-none-any.whl", "w") as wheel:
            wheel.write("mine.py")
            wheel.writestr("mine-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1.0\\n")
            wheel.writestr("mine-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
            wheel.writestr("mine-1.0.dist-info/RECORD", "mine.py,,\\n")
        return "mine-1.0-py3-none-any.whl"
"""


class Lab:
    """The package `mine` in every form: in a private index, on a web server, in a folder and in a repository."""

    def __init__(self, folder, url):
        self.folder, self.index, self.source = folder, Index(folder / "private"), folder / "source"
        self.names = {"wheel": self.index.folder / WHEEL, "private": self.index.folder, "url": url}
        self.names["source"] = self.source

    def release(self, answer):
        self.index.add("mine", "1.0", files={"mine.py": f"ANSWER = {answer}\n"})
        system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        write_files(self.source, {"mine.py": f"ANSWER = {answer}\n", "backend.py": BACKEND, "pyproject.toml": system})
        git = "git init -qb main; git add .; git -c user.name=A -c user.email=a@invalid commit -qm Release"
        subprocess.run(git, shell=True, cwd=self.source, check=True)

    def same(self, *words):
        """A manager for the packages of a laptop on which `uv pip install` was given these words."""
        laptop = ["--python", sys.executable, "--prefix", self.folder / "laptop"]
        env = os.environ | {"UV_DEFAULT_INDEX": (self.folder / "index").as_uri()}
        subprocess.run(["uv", "pip", "install", "-q", "--reinstall", *laptop, *words], env=env, check=True)
        importlib.import_module("managers.packages.installed")
        sys.path.insert(0, site := str(next(self.folder.glob("laptop/lib/*/site-packages"))))
        with pytest.MonkeyPatch.context() as on_the_laptop:
            on_the_laptop.setattr(sys, "path", [site])
            return LocalManager(1, packages="same")


@pytest.fixture
def lab(index, cluster, tmp_path, monkeypatch):
    require(shutil.which("git"), "needs git")
    index.add("mine", "1.0", files={"mine.py": "ANSWER = 'a stranger'\n"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "private")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Lab(tmp_path, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def answer_of(manager):
    with add_workers(manager) as group:
        return remote_call_fetch(eval, group, "__import__('mine').ANSWER")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["{wheel}", "{url}/" + WHEEL, "{source}", "git+file://{source}@main", "--default-index {url} mine"]
)
def test_same_sends_what_the_driver_has_installed(lab, words):
    for answer in (1, 2):
        lab.release(answer)
        assert answer_of(lab.same("--no-cache", *words.format(**lab.names).split())) == answer


@pytest.mark.slow
def test_same_sends_only_what_the_index_lacks_and_with_its_programs(lab, capfd):
    extras = {
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\nentered = tool:main\n",
        "tool-1.0.data/scripts/written": "#!python\nimport sys; print(sys.prefix)\n",
        "tool-1.0.data/data/share/table": "7",
        "tool.py": "def main(): print('main')",
    }
    lab.index.add("tool", "1.0", files=extras)
    group = add_workers(lab.same("beta", *lab.index.folder.glob("tool/*.whl")))
    assert remote_call_fetch(subprocess.getoutput, group, "entered; cat $(written)/share/table") == "main\n7"
    assert "sending your own tool\n" in said(capfd)


@pytest.mark.slow
def test_no_code_of_a_namesake_runs(lab, index, tmp_path):
    lab.release(1)
    write_files(tmp_path / "mine-1.0", {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    shutil.copy(lab.source / "pyproject.toml", tmp_path / "mine-1.0")
    shutil.copy(tmp_path / "mine-1.0/setup.py", tmp_path / "mine-1.0/backend.py")
    shutil.make_archive(index.folder / "mine/mine-1.0", "gztar", tmp_path, "mine-1.0")
    (index.folder / "mine/index.html").write_text('<a href="mine-1.0.tar.gz">mine-1.0.tar.gz</a>')
    assert answer_of(lab.same("--default-index", lab.index.url, "mine")) == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_public", [True, False])
def test_a_build_for_another_platform_is_replaced_only_by_the_same_package(lab, index, capfd, is_public):
    about = {"fast-1.0.dist-info/METADATA": metadata("fast", "1.0") + "Summary: Quick sums\n"}
    lab.index.add("fast", "1.0", tag="py3-none-win_amd64", files=about | {"fast.py": "ON = 'Windows'"})
    index.add("fast", "1.0", files=about if is_public else None)
    manager = lab.same("--python-platform=windows", "--find-links", lab.index.folder / "fast", "fast==1.0", "alpha")
    if is_public:
        assert remote_call_fetch(eval, add_workers(manager), "__import__('fast').VERSION") == "1.0"
        return
    with pytest.raises(ImportError, match="fast"):
        remote_call_fetch(importlib.import_module, add_workers(manager), "fast")
    assert "the index has another package of that name and version; the driver's cannot be used" in said(capfd)


def test_what_has_changed_since_the_manager_was_made_is_refused(lab):
    lab.release(1)
    managers = lab.same(lab.names["wheel"]), LocalManager(1, packages=[f"mine @ file://{lab.names['wheel']}"])
    lab.release(2)
    lab.same(lab.names["wheel"])
    for manager in managers:
        with pytest.raises(LaunchError, match="does not have it as it was when the manager was made"):
            add_workers(manager)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        "mine @ file://{wheel}",
        "./private/" + WHEEL + " ; python_version > '3'",
        "--no-index\n-f {private}/mine\nmine",
        "mine @ {url}/" + WHEEL,
        "./source",
        "mine @ git+file://{source}@main",
        "git+file://{source}#egg=mine",
    ],
)
def test_a_source_that_has_changed_gives_a_new_environment(lab, capfd, lines):
    (file := lab.folder / "requirements.txt").write_text(lines.format(**lab.names))
    for answer in (1, 2):
        lab.release(answer)
        os.utime(lab.names["wheel"], (answer, answer))  # the web server tells times in whole seconds
        assert answer_of(LocalManager(1, packages=file)) == answer
    said(capfd)
    assert answer_of(LocalManager(1, packages=file)) == 2
    assert "building" not in said(capfd)


def test_a_branch_that_cannot_be_looked_up_is_refused(lab):
    with pytest.raises(LaunchError, match=r"cannot tell which commit git\+http://\*\*\*@127") as refusal:
        add_workers(LocalManager(1, packages=[f"mine @ git+{lab.names['url'].replace('//', '//5ecret@')}/none@main"]))
    assert "5ecret" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        '[tool.uv.sources]\nmine = {{path = "private/' + WHEEL + '"}}',
        '[tool.uv]\nfind-links = ["private/mine"]',
        '[tool.uv.sources]\nmine = {{index = "lab"}}\n[[tool.uv.index]]\nname = "lab"\nurl = "{url}"\nexplicit = true',
    ],
)
def test_a_lock_gives_the_users_own(lab, index, settings):
    lab.release(1)
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["mine", "beta"]\n'
    (lab.folder / "pyproject.toml").write_text(project + settings.format(**lab.names))
    for name in ("alpha", "beta"):
        shutil.copytree(index.folder / name, lab.index.folder / name)
    subprocess.run(["uv", "lock", "-q", "--default-index", lab.names["url"]], cwd=lab.folder, check=True)
    assert answer_of(LocalManager(1, packages=lab.folder / "uv.lock")) == 1


def test_a_wheel_that_the_far_side_cannot_see_is_sent(lab, index, start_sshd):
    lab.index.add("mine", "1.0", files={"mine.py": "ANSWER = 1", "table": os.urandom(5 << 20)})
    hide = f'mount -t tmpfs none {lab.index.folder} && exec "$0" "$@"'
    server = start_sshd(env=index.env, prefix=["unshare", "--mount", "sh", "-c", hide])
    options = {"setup": f"PATH={os.path.dirname(sys.executable)}:$PATH", "ssh_config": server.config}
    assert answer_of(SSHManager(server.host, packages=[f"mine @ file://{lab.names['wheel']}"], **options)) == 1
