"""Queues on a real Slurm: here, behind SSH, and behind a cluster module."""

import getpass
import os
import shutil
import sys
from pathlib import Path
from subprocess import CalledProcessError

import psutil
import pytest

from managers import from_queue
from tests.cli.support import workers
from tests.managers.queues.support import TEMPLATE, slurm_file, templated
from tests.support import require, write_script
from workers import (
    Cluster,
    LaunchError,
    Registry,
    add_workers,
    everywhere,
    pmap,
    remote_call_fetch,
    worker_info,
)
from workers.coordinator import bootstrap

LMOD = Path("/usr/share/lmod/lmod/libexec/lmod")


def variable(name):
    return list(everywhere(os.getenv, name).values())


def test_a_queue_without_a_template(queue_file, slurm):
    queue_file(slurm_file("partition: short\ntime: 2m\nenv: {GREETING: 'it''s $5 *'}"))
    with Cluster():
        add_workers(from_queue("q", 2))
        assert slurm.queue("%P %l") == ["short 2:00"]
        assert variable("GREETING") == ["it's $5 *"] * 2
    slurm.wait_until_empty()


def test_a_pysqa_template_starts_many_workers_and_shows_no_secret(queue_file, slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.coordinator.bootstrap.secret", _marked(bootstrap.secret))
    body = "set -euvx\nexport FROM_SITE=yes\necho {{command}}\ncd {{working_directory}} && {{command}}\necho done"
    templated(queue_file, TEMPLATE.replace("{{command}}", body))
    odd = Path.cwd() / "it's $a folder"
    odd.mkdir()
    with Cluster(log_dir=tmp_path / "logs"):
        add_workers(from_queue("q", 3, cpus=2, memory="200M", cwd=odd, comment="mine"))
        assert slurm.queue("%C %l %k") == ["6 30:00 mine"]
        assert pmap(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
        assert variable("FROM_SITE") == ["yes"] * 3
        assert set(everywhere(os.getcwd).values()) == {str(odd)}
        assert "MARKED" not in _all_that_others_might_see(slurm, tmp_path)
    slurm.wait_until_empty()
    assert not list(tmp_path.rglob("time.out"))


def _marked(secret):
    """The secret, with a comment at the end of its first line by which to know it."""
    return lambda *arguments: secret(*arguments).replace("\n", " # MARKED\n", 1)


def _all_that_others_might_see(lab, folder):
    """The arguments and variables of the job's processes, the logs, and Slurm's files that others can read."""
    processes = psutil.process_iter(["cmdline", "environ"])
    seen = [str(p.info) for p in processes if (p.info["environ"] or {}).get("SLURM_CONF") == str(lab.conf)]
    assert any("srun" in process for process in seen)
    files = [*folder.rglob("*"), *(path for path in lab.folder.rglob("*") if path.lstat().st_mode & 0o044)]
    return "".join([*seen, *(path.read_text(errors="replace") for path in files if path.is_file())])


@pytest.mark.parametrize(
    ("line", "jobs"),
    [
        ("srun --mpi=none -n {{cores}} \\\n  nice -n 1 {{command}}", ["4"]),
        ('nice -n 1 sh -c "{{command}}"', ["2", "2"]),
    ],
)
def test_a_template_may_wrap_the_command(queue_file, slurm, line, jobs):
    templated(queue_file, TEMPLATE.replace("{{command}}", line))
    with Cluster():
        add_workers(from_queue("q", 2, cpus=2))
        assert slurm.queue("%C") == jobs
        assert all(niceness >= 1 for niceness in everywhere(os.nice, 0).values())
        assert variable("OMP_NUM_THREADS") == ["2", "2"]


def test_a_template_that_counts_cores_as_cpus_per_task(queue_file, slurm):
    templated(queue_file, TEMPLATE.replace("--ntasks", "--cpus-per-task"))
    with Cluster():
        add_workers(from_queue("q", 3))
        assert slurm.queue("%C") == ["3"]


def test_a_failing_template_is_quoted(queue_file, slurm):
    templated(queue_file, "#!/bin/sh\necho no licence today >&2\nexit 7\n{{command}}")
    with Cluster(), pytest.raises(LaunchError, match=r"(?s)exit code 7.*no licence today"):
        add_workers(from_queue("q"))


def test_gent_swaps_the_cluster_module(queue_file, slurm, tmp_path, monkeypatch):
    require(LMOD.exists(), "needs `apt install lmod`")
    queue_file(f'setenv("SLURM_CONF", "{slurm.conf}")\nsetenv("SWAPPED", "yes")', "cluster/west.lua", tmp_path)
    queue_file("", "cluster/east.lua", tmp_path)
    for name in [name for name in os.environ if name.startswith(("BASH_FUNC_", "BASH_ENV"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LMOD_CMD", str(LMOD))
    monkeypatch.setenv("MODULEPATH", str(tmp_path))
    queue_file(TEMPLATE, "job.sh")
    queue_file("""
        queue_type: GENT
        prefix: module load cluster/east
        cluster: [east, west]
        queues:
          far: {cluster: west, cores_min: 1, cores_max: 8, run_time_max: 600, script: job.sh}
    """)
    with Cluster():
        (worker,) = add_workers(from_queue("far"))
        assert variable("SWAPPED") == ["yes"]
        assert worker_info(worker).job.startswith(f"{slurm.queue()[0]}@")
    slurm.wait_until_empty()


@pytest.fixture
def far(queue_file, slurm, start_sshd):
    """Writes a REMOTE file for a login node, whose own queue file is in its home."""
    server = start_sshd("AllowTcpForwarding yes", env=slurm.env)
    queue_file(TEMPLATE, "job.sh", server.home / "queues")
    queue_file(slurm_file("script: job.sh\ncores_max: 4"), folder=server.home / "queues")
    (server.home / "work" / "project").mkdir(parents=True)

    def write(more="", queue="q"):
        queue_file(f"""
            queue_type: REMOTE
            ssh_host: 127.0.0.1
            ssh_port: {server.port}
            ssh_username: {getpass.getuser()}
            ssh_key: {server.key}
            known_hosts: {server.known_hosts}
            ssh_remote_config_dir: ~/queues/
            ssh_remote_path: {server.home}/work/
            ssh_local_path: ~/
            ssh_continous_connection: True
            {more}
            queues:
              {queue}: {{cores_max: 100, run_time_max: 600}}
        """)
        return server

    return write


def test_remote_uses_the_far_sides_template(far, slurm):
    server = far("ssh_password: hunter2")
    with pytest.warns(UserWarning, match="line 11: ssh_password is not used") as warned:
        manager = from_queue("q", 2, comment="far")
    assert "hunter2" not in str(warned[0].message)
    with Cluster():
        ids = add_workers(manager)
        assert slurm.queue("%C %l %k") == ["2 10:00 far"]
        assert remote_call_fetch(os.getcwd, ids[0]) == str(server.home / "work" / "project")
    slurm.wait_until_empty()


def test_remote_through_a_second_host_and_its_refusals(far, queue_file):
    server = far("ssh_proxy_host: 127.0.0.1")
    with pytest.raises(ValueError, match=r"more than the 4 .*127.0.0.1:\d+:~/queues/queue.yaml, line 5"):
        from_queue("q", 5)
    assert server.logins() == 2
    far(queue="qq")
    with pytest.raises(ValueError, match=r"has no such queue. Did you mean 'q'"):
        from_queue("qq")
    far()
    queue_file(slurm_file("ssh_command: other"), folder=server.home / "queues")
    with pytest.raises(ValueError, match="line 4: ssh_command: another host's file may not set this"):
        from_queue("q")


@pytest.mark.parametrize("hop", ["", "ssh_proxy_host: 127.0.0.1"])
@pytest.mark.parametrize("in_file", [True, False])
def test_remote_gives_its_keys_to_the_users_own_ssh_command(far, tmp_path, hop, in_file):
    ssh = write_script(tmp_path, f'#!/bin/sh\necho >> {tmp_path}/used\nexec ssh "$@"\n', "my-ssh")
    ssh.chmod(0o755)
    server = far(f"{hop}\n            ssh_command: {ssh if in_file else 'false'}")
    manager = from_queue("q", **({} if in_file else {"ssh_command": str(ssh)}))
    assert (tmp_path / "used").read_text().count("\n") == server.logins() == (2 if hop else 1)
    manager.connect().close()


def test_a_far_file_cannot_have_a_file_here_read(far, queue_file, tmp_path):
    folder = far().home / "queues"
    (tmp_path / "private.txt").write_text("alpha")
    queue_file(slurm_file(f"packages: {tmp_path}/private.txt"), folder=folder)
    with pytest.raises(ValueError, match="line 4: packages: another host's file may not name a file"):
        from_queue("q")
    for allowed in ("same", "[alpha]"):
        queue_file(slurm_file(f"packages: {allowed}"), folder=folder)
        assert from_queue("q").packages


def test_the_local_file_wins_over_the_far_one(far, queue_file):
    server = far("python_executable: /near/python")
    queue_file(slurm_file("python: /far/python\ncwd: /far\nvia: null"), folder=server.home / "queues")
    manager = from_queue("q")
    assert (manager.python, manager.cwd) == ("/near/python", str(server.home / "work" / "project"))
    assert manager.via.endswith(f"127.0.0.1:{server.port}")


def test_remote_logs_in_with_the_python_or_setup_that_it_is_given(queue_file, start_sshd, tmp_path):
    (tools := tmp_path / "no-python").mkdir()
    for name in ("sh", "head"):
        (tools / name).symlink_to(shutil.which(name))
    server = start_sshd(f"ForceCommand PATH={tools} /bin/sh")
    queue_file(slurm_file("account: far"), folder=server.home / "queues")
    login = f"ssh_host: {server.host}, ssh_remote_config_dir: ~/queues"
    setup, config = f"PATH=$PATH:{Path(sys.executable).parent}", f"ssh_config: {server.config}"
    for keys in (f"python: {sys.executable}", f"setup: '{setup}'"):
        queue_file(f"{{queue_type: REMOTE, {login}, {config}, queues: {{q: {{{keys}}}}}}}")
        assert from_queue("q").account == "far"
    queue_file(f"{{queue_type: REMOTE, {login}, {config}, queues: {{q: }}}}")
    assert from_queue("q", python=sys.executable).account == "far"
    assert "--account=far" in workers("script", "q", "-o", f"setup={setup}").stdout


def test_status_logs_in_once_for_all_queues_of_a_host_and_says_so(far, queue_file):
    server = far(queue="a:\n              b:\n              q")
    queue_file("queue_type: SLURM\nqueues: {a: , b: , q: }", folder=server.home / "queues")
    said = workers("status").stderr
    assert said == f"logging in to {getpass.getuser()}@127.0.0.1:{server.port}\n" and server.logins() == 1
    workers("cancel", "--all", "--on", "q", "-o", "time=1m")
    assert server.logins() == 2


def test_status_does_not_repeat_a_login_that_failed(far, tmp_path):
    ssh = write_script(tmp_path, f"#!/bin/sh\necho >> {tmp_path}/tried\nexit 255\n", "my-ssh")
    ssh.chmod(0o755)
    far(f"ssh_command: {ssh}", queue="a:\n              q")
    assert workers("status", status=1).stderr.count("not asked: queue") == 2
    assert (tmp_path / "tried").read_text() == "\n"


@pytest.mark.parametrize("wrapper", ["", "srun "])
def test_resubmitting_with_options_goes_through_the_template_and_the_limits(queue_file, slurm, tmp_path, wrapper):
    template = 'export SEEN="{{cores}} {{run_time_max}} {{label}}{{ "!" if loud }}"\n' + wrapper + "{{command}}"
    templated(queue_file, template, "label: old\nloud: no\ncores_max: 2\nrun_time_max: 600")
    job = Registry(tmp_path / "jobs").run(from_queue("q"), 'echo "$SEEN" >> ran; false', name="one")
    job.wait(60)
    resubmit = ["jobs", tmp_path / "jobs", "resubmit", "one"]
    assert "more than the 2 that queue 'q' allows" in workers(*resubmit, "-o", "cpus=3", status=1).stderr
    workers(*resubmit, "-o", "cpus=2", "-o", "time=5m", "-o", "label=new")
    job.wait(60)
    assert Path("ran").read_text() == "1 600 old\n2 300 new\n"
    assert "more than the 00:10:00" in workers(*resubmit, "-o", "time=1h", status=1).stderr


def test_a_detached_job_runs_in_the_template_and_can_be_resubmitted(queue_file, slurm, tmp_path):
    templated(queue_file, "export FROM_SITE=yes\nsrun {{command}}")
    job = Registry(tmp_path / "jobs").run(from_queue("q"), 'echo "$FROM_SITE" >> ran; false', name="one")
    for runs in (1, 2):
        with pytest.raises(CalledProcessError):
            job.result(timeout=60)
        assert Path("ran").read_text() == "yes\n" * runs
        if runs == 1:
            job = Registry(tmp_path / "jobs")["one"]
            job.resubmit()
