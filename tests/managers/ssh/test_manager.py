"""SSHManager, as users meet it."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from managers import SSHManager
from tests.fixtures.sshd import free_port
from tests.managers.ssh.test_shell import both_transports
from tests.support import alive, require, wait_until, write_script
from workers import Cluster, LaunchError, WorkerLost, everywhere, pmap, remote_call, remote_call_fetch, worker_info


def listening(process):
    return sorted(entry.laddr for entry in process.net_connections() if entry.status == psutil.CONN_LISTEN)


@both_transports
def test_one_login_for_each_host_no_open_port_and_nothing_left(start_sshd, ssh_command):
    sshd = start_sshd()
    before = listening(psutil.Process())
    with Cluster() as cluster:
        ids = cluster.add_workers(SSHManager(["a", ("b", 3)], ssh_config=sshd.config, ssh_command=ssh_command))
        assert Counter(worker_info(id).job for id in ids) == {"a": 1, "b": 3}
        assert pmap(lambda x: x * x, range(50)) == [x * x for x in range(50)]
        data = os.urandom(5_000_000)
        assert remote_call_fetch(lambda data: data[::-1], ids[0], data) == data[::-1]
        assert set(everywhere(lambda: (sys.executable, os.getcwd())).values()) == {(sys.executable, os.getcwd())}
        assert sshd.logins() == 2
        assert listening(psutil.Process()) == before
        far_side = sshd.descendants()
        assert {address.ip for process in far_side for address in listening(process)} == {"127.0.0.1"}
    wait_until(lambda: not any(alive(process.pid) for process in far_side))


def test_auto_fits_the_cpus(sshd, cluster):
    group = cluster.add_workers(
        SSHManager([(sshd.host, "auto")], ssh_config=sshd.config, cpus=len(os.sched_getaffinity(0)))
    )
    assert len(group) == 1


def test_tcsh_a_chatty_startup_file_and_awkward_paths(start_sshd, cluster):
    require(shutil.which("tcsh"), "needs tcsh: apt-get install tcsh")
    sshd = start_sshd('ForceCommand exec tcsh -c "$SSH_ORIGINAL_COMMAND"')
    (sshd.home / ".cshrc").write_text("echo Welcome\nprintf 'no newline'\nsetenv READ_BY tcsh\n")
    folder = sshd.home / 'it\'s a "folder" $HOME!'
    folder.mkdir()
    (folder / "my python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "my python").chmod(0o755)
    options = {"cwd": f"~/{folder.name}", "python": folder / "my python", "env": {"WORD": "a'b!\nc"}}
    (worker,) = cluster.add_workers(SSHManager(sshd.host, ssh_config=sshd.config, **options))
    seen = remote_call_fetch(lambda: (os.getcwd(), os.environ["WORD"], os.environ["READ_BY"]), worker)
    assert seen == (str(folder), "a'b!\nc", "tcsh")


def test_a_host_that_fails_is_named_and_min_workers_goes_on_without_it(sshd, cluster):
    broken = f"broken:{free_port()}"
    with pytest.raises(LaunchError, match=rf"(?s){broken}.*cannot be reached"):
        cluster.add_workers(SSHManager([sshd.host, broken], ssh_config=sshd.config))
    group = cluster.add_workers(SSHManager([broken, sshd.host], ssh_config=sshd.config), min_workers=1)
    assert [worker_info(id).job for id in group] == [sshd.host]


def test_a_missing_interpreter_is_named(sshd, cluster):
    with pytest.raises(LaunchError, match=r"(?s)/no/python was not found.*python="):
        cluster.add_workers(SSHManager(sshd.host, ssh_config=sshd.config, python="/no/python"))


def test_growth_is_spread_over_the_hosts_and_their_logins(start_sshd, cluster):
    sshd = start_sshd()
    group = cluster.add_workers(SSHManager(["a", "2*b"], ssh_config=sshd.config))
    group.scale(6)
    group.wait(6, timeout=60)
    assert Counter(worker_info(id).job for id in group) == {"a": 2, "b": 4}
    assert sshd.logins() == 2


def test_a_lost_login_is_the_named_cause(start_sshd):
    sshd = start_sshd()
    with Cluster(lease=3) as cluster:
        (worker,) = cluster.add_workers(SSHManager(sshd.host, ssh_config=sshd.config))
        call = remote_call(signal.pause, worker)
        far_side = sshd.descendants()
        sshd.key.unlink()  # or the driver would log in again
        sshd.drop_logins()
        with pytest.raises(WorkerLost, match="SSH login"):
            call.result(30)
        wait_until(lambda: not any(alive(process.pid) for process in far_side))


@both_transports
def test_a_suspended_driver_keeps_its_workers_and_a_killed_one_does_not(start_sshd, tmp_path, ssh_command):
    sshd = start_sshd()
    source = f"""
        import os, signal, sys, time
        from managers import SSHManager
        from workers import add_workers, remote_call_fetch

        (worker,) = add_workers(SSHManager("a", ssh_config={str(sshd.config)!r}, ssh_command={ssh_command!r}))
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(remote_call_fetch(abs, worker, -7), flush=True)
        time.sleep(60)
    """
    argv, env = [sys.executable, write_script(tmp_path, source)], {**os.environ, "WORKERS_SSH_SILENCE": "1"}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as driver:
        try:
            wait_until(lambda: psutil.Process(driver.pid).status() == psutil.STATUS_STOPPED, 60)
            far_side = sshd.descendants()
            assert psutil.wait_procs(far_side, timeout=2)[0] == []
            driver.send_signal(signal.SIGCONT)
            assert driver.stdout.readline() == b"7\n"
        finally:
            driver.kill()
        # The forked child lives on until the end of this block.
        wait_until(lambda: not any(alive(process.pid) for process in far_side), 15)


def test_a_slip_for_ssh_config_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'ssh_config'"):
        SSHManager("a", config=os.devnull)


def test_a_manager_that_an_older_named_cluster_stored_opens():
    stored = b"cmanagers.base\nremade\n(cmanagers.ssh\nSSHManager\n(Va\nt(Vconfig\nV/dev/null\ndNtR."
    assert pickle.loads(stored).ssh_config == "/dev/null"


def test_setup_finds_the_modules_that_the_login_profile_adds(start_sshd, cluster):
    require(os.path.exists("/usr/share/lmod/lmod/libexec/lmod"), "needs `apt install lmod`")
    sshd = start_sshd()
    (modules := sshd.home / "my modules").mkdir()
    (modules / "solver.lua").write_text('setenv("SOLVER", "2.1")')
    (sshd.home / ".bash_profile").write_text(f'printf Welcome; cd /; export MODULEPATH="{modules}:$MODULEPATH"')
    group = cluster.add_workers(SSHManager(sshd.host, ssh_config=sshd.config, setup="module load solver"))
    assert remote_call_fetch(os.getenv, group, "SOLVER") == "2.1"
