"""The script that starts a worker, under bash and under a plain POSIX shell."""

import os
import shutil
import subprocess
import sys

import pytest

from managers import LocalManager, ManagerError, SlurmManager
from managers.batch.job import Job
from managers.batch.launches import redirect_output
from managers.script import explain_exit, worker_script
from tests.support import require
from workers import LaunchError, add_workers

ECHO = ["-c", "import os, sys; print(os.environ.get('A'), os.getcwd(), sys.stdin.read())"]


@pytest.fixture(params=["bash", "sh"])
def run(request):
    def run(env=None, **options):
        manager = SlurmManager(1, **options)
        argv = [shutil.which(request.param), "-c", worker_script(manager, ECHO)]
        done = subprocess.run(argv, input="secret", capture_output=True, text=True, env=env)
        return done, explain_exit(manager, done.returncode)[0]

    return run


def test_setup_may_span_lines_and_cannot_eat_the_secret(run, tmp_path):
    (tmp_path / "lenient").write_text('false\nA="$A$#"\n')
    setup = "\ufeffcat\r\n\r\n# a comment\r\nif true; then\r\n  export A=\\\r\nx\r\nfi\r\n. ./lenient\r\nset -eu\r\n"
    done, _ = run(setup=[setup, "cat >/dev/null <<END\nit's\nEND"], cwd=tmp_path)
    assert done.stdout == f"x0 {tmp_path} secret\n", done.stderr


@pytest.mark.parametrize("line", ["false", "false && true", ". /nope", "exit 0", "if", "echo 'open"])
def test_any_failing_line_is_named(run, line):
    done, meaning = run(setup=["true", line, "true"])
    assert not done.stdout
    assert "setup line 2 failed" in done.stderr
    assert meaning.endswith(f"setup line 2 failed: {line}")


def test_a_missing_folder_or_interpreter_has_its_own_code(run, tmp_path):
    assert "working folder /nope" in run(cwd="/nope")[1]
    for python in ("/nope", "no-such-python", tmp_path):
        assert f"interpreter {python} was not found" in run(python=python)[1]


def test_a_tilde_is_the_home_of_the_far_side(run, tmp_path):
    (tmp_path / "a $b").mkdir()
    (tmp_path / "py").symlink_to(sys.executable)
    done, _ = run(env=os.environ | {"HOME": str(tmp_path)}, cwd="~/a $b", python="~/py")
    assert done.stdout == f"None {tmp_path}/a $b secret\n"


def test_another_python_is_found_where_the_drivers_is_missing(run, tmp_path, monkeypatch):
    (tmp_path / "python3").symlink_to("/bin/false")
    (tmp_path / "uname").symlink_to(shutil.which("uname"))
    real = sys.executable
    monkeypatch.setattr(sys, "executable", "/nope/python")
    assert "was not found" in run(env={"PATH": str(tmp_path)})[1]
    (tmp_path / "python").symlink_to(real)
    assert run(env={"PATH": str(tmp_path)})[0].stdout.endswith("secret\n")


def test_a_verbose_setup_does_not_print_the_secret():
    script = worker_script(SlurmManager(1, setup="set -xv"), ["-c", "pass"], secret="the cookie")
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    assert "the cookie" not in done.stderr


def test_a_job_that_must_log_on_its_node_removes_the_old_logs_there():
    in_own_mounts = ["unshare", "--map-root-user", "--mount"]
    require(sys.platform == "linux" and not subprocess.call([*in_own_mounts, "true"]), "a new /tmp needs `unshare`")
    script = f"""
        mount -t tmpfs none /tmp && mkdir -m 700 /tmp/hpc-workers-0 && cd /tmp/hpc-workers-0 && mkdir code || exit
        touch -d '31 days ago' old.0.log code/data.log other; touch -d '29 days ago' recent.0.log
        WORKERS_ARRAY_INDEX=0
        ({redirect_output(Job("new", "", "/nowhere/new"))})
        find . -type f | sort
    """
    left = subprocess.check_output([*in_own_mounts, "sh", "-c", script], text=True).split()
    assert left == ["./code/data.log", "./new.0.log", "./other", "./recent.0.log"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://5ecret@host/a.git@main", "https://***@host/a.git@main"),
        ("https://me:p@5ecret@host", "https://***@host"),
        ("https://me:5ec/ret@host", "https://***@host"),
        ("https://host/a.whl?token=5ecret#sha256=1", "https://host/a.whl?***#sha256=1"),
        ("https://host/t/ab-5ecret-0123456789/lab", "https://host/t/***/lab"),
        ("ssh://git@host:22/a.git@v1", "ssh://git@host:22/a.git@v1"),
    ],
)
def test_a_line_that_fails_is_quoted_without_its_credentials(cluster, url, shown):
    with pytest.raises(LaunchError) as in_setup:
        add_workers(LocalManager(1, setup=["true", f"false '{url}'"]))
    with pytest.raises(ManagerError) as in_prefix:
        SlurmManager(prefix=f"false '{url}'").connect()
    for error in (in_setup.value, in_prefix.value):
        assert f"false '{shown}'" in str(error) and "5ec" not in str(error)
