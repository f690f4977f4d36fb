"""However the driver ends, its jobs do too, and only its own."""

import os
import re
import signal
import sys

import psutil
import pytest

from managers import SlurmManager
from tests.managers.slurm.support import driver, modes, wrap_commands
from tests.support import alive, wait_until, write_script
from workers import add_workers

RUNNING_AND_PENDING = """
    import os, subprocess, time
    from managers import SlurmManager
    from workers import add_workers, remote_call_fetch

    def processes():
        return os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    groups = []
    for mode in "srun", "sbatch", "array":
        groups.append(add_workers(SlurmManager(2, mode), min_workers=0))
        add_workers(SlurmManager(2, mode, options="--begin=now+600"), min_workers=0)
    for group in groups:
        group.wait(2)
        print("pids", *remote_call_fetch(processes, group[0]))
    if not os.fork():
        time.sleep(20 if "{ending}" == "kill" else 0)
        os._exit(0)
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.05)
    assert "{ending}" == "exit"
"""
ENDINGS = {
    "exit": lambda process, folder: (folder / "go").touch(),
    "exception": lambda process, folder: (folder / "go").touch(),
    "ctrl-c": lambda process, folder: os.killpg(process.pid, signal.SIGINT),
    "kill": lambda process, folder: process.kill(),
    "kill group": lambda process, folder: os.killpg(process.pid, signal.SIGKILL),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_running_and_pending_jobs_go_with_the_driver(slurm, tmp_path, ending, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stranger = slurm.submit()
    with driver(tmp_path, RUNNING_AND_PENDING.format(ending=ending)) as process:
        process.await_text("ready")
        wait_until(lambda: slurm.queue("%T").count("PENDING") == 4)
        pids = [int(pid) for line in re.findall("pids (.*)", process.printed()) for pid in line.split()]
        assert len(pids) == 9
        ENDINGS[ending](process, tmp_path)
        process.wait(20)
        wait_until(lambda: slurm.queue() == [stranger] and not any(map(alive, pids)), 15, "jobs and workers to end")
        wait_until(lambda: not list(tmp_path.rglob("workers*.log")))
        if ending == "kill":
            os.killpg(process.pid, signal.SIGKILL)  # the forked child, which kept nothing alive


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@modes("sbatch", "srun")
def test_a_submission_that_is_under_way_is_caught(slurm, tmp_path, mode, how):
    # The job reaches the controller after the driver has gone, as it does when the controller is busy.
    late = f"""
        echo submitting >>{tmp_path}/driver.log
        setsid sh -c 'sleep 1; /usr/bin/sbatch -H -o /dev/null "$1" --wrap=: >{tmp_path}/job' sh \
            "$(printf '%s\\n' "$@" | grep -e --job-name)" >/dev/null 2>&1 &
        sleep 3; exit 1
    """
    source = f"""
        from managers import SlurmManager
        from workers import add_workers
        add_workers(SlurmManager(2, "{mode}", bin_dir="{wrap_commands(tmp_path, **{mode: late})}"))
    """
    with driver(tmp_path, source) as process:
        process.await_text("submitting")
        os.killpg(process.pid, how)
        wait_until(lambda: (tmp_path / "job").exists() and (tmp_path / "job").read_text())
        slurm.wait_until_empty()


def test_killing_a_driver_ends_its_step_but_not_its_allocation(slurm, tmp_path):
    source = """
        import os, signal
        from managers import SlurmManager
        from workers import add_workers
        add_workers(SlurmManager(2, setup="touch started$SLURM_PROCID; sleep 600"), min_workers=0)
        # A step whose srun ends while its tasks are still being launched can linger in Slurm, even after scancel.
        while not (os.path.exists("started0") and os.path.exists("started1")):
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = f"cd {tmp_path}; {sys.executable} {write_script(tmp_path, source)}; touch killed; exec sleep 600"
    job = slurm.submit("--ntasks=2", command=command)
    wait_until((tmp_path / "killed").exists)
    wait_until(lambda: slurm.run("squeue", "--noheader", "--steps", "--format=%i").split() == [f"{job}.batch"], 15)
    assert slurm.queue("%T") == ["RUNNING"]


def test_no_helper_process_outlives_the_workers(slurm, tmp_path):
    source = """
        import time
        from managers import SlurmManager
        from workers import add_workers
        for mode in "srun", "array":
            add_workers(SlurmManager(1, mode)).close()
        print("closed")
        time.sleep(60)
    """
    with driver(tmp_path, source) as process:
        process.await_text("closed")
        wait_until(lambda: not psutil.Process(process.pid).children())


@pytest.mark.parametrize(
    "options",
    ['mode="srun", cluster="north"', 'mode="sbatch", cluster="north"', 'template=lambda job, command: "no command"'],
)
def test_a_refused_submission_leaves_no_helper_process(slurm, tmp_path, options):
    source = f"""
        import psutil
        from managers import SlurmManager
        from workers import LaunchError, add_workers
        try:
            add_workers(SlurmManager(1, {options}))
        except LaunchError:
            print("children:", psutil.Process().children())
    """
    with driver(tmp_path, source) as process:
        process.wait(60)
        assert "children: []" in process.printed()


@pytest.mark.long
def test_a_job_whose_answer_was_lost_is_cancelled_once_that_is_possible(slurm, tmp_path):
    folder = wrap_commands(
        tmp_path,
        sbatch='/usr/bin/sbatch --hold "$@" >job; echo "Zero Bytes were transmitted or received" >&2; exit 1',
        scancel="mkdir tried && exit 1",
        squeue="exit 0",  # a job that is listed would be taken after all
    )
    source = f"""
        import time
        from managers import SlurmManager
        from workers import LaunchError, add_workers
        try:
            add_workers(SlurmManager(1, "sbatch", bin_dir="{folder}"))
        except LaunchError as error:
            print(error)
            time.sleep(60)
    """
    with driver(tmp_path, source) as process:
        process.await_text("Zero Bytes")
        assert (tmp_path / "job").read_text()
        slurm.wait_until_empty()
        wait_until(lambda: not psutil.Process(process.pid).children(), 30)


@pytest.mark.parametrize("mode", ["srun", "sbatch", "array"])
def test_a_setup_command_that_misses_the_cancellation_does_not_outlive_its_job(slurm, cluster, tmp_path, mode):
    """As one does that starts just when Slurm signals. The lab's Slurm knows a job's processes only by descent."""
    deaf = "sh -c 'trap \"\" TERM; echo > started-$$; exec sleep 600'"
    group = add_workers(SlurmManager(2, mode, cwd=tmp_path, setup=[deaf]), min_workers=0)
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
    pids = [int(path.name.removeprefix("started-")) for path in tmp_path.glob("started-*")]
    try:
        group.close()
        wait_until(lambda: not any(map(alive, pids)), 20)
    finally:
        for pid in filter(alive, pids):
            os.kill(pid, signal.SIGKILL)
    slurm.wait_until_empty(30)


def test_a_relative_slurm_conf_still_holds_after_a_chdir_and_a_kill(slurm, tmp_path):
    (tmp_path / "site").symlink_to(slurm.folder)
    source = """
        import os, time
        os.environ["SLURM_CONF"] = "site/slurm.conf"
        from managers import SlurmManager
        from workers import add_workers

        add_workers(SlurmManager(1, "sbatch", options="--begin=now+600"), min_workers=0)
        while not os.path.exists("queued"):
            time.sleep(0.05)
        os.chdir("/")
        print("ready")
        time.sleep(600)
    """
    with driver(tmp_path, source) as process:
        wait_until(slurm.queue, 30)
        (tmp_path / "queued").touch()
        process.await_text("ready")
        process.kill()
        slurm.wait_until_empty()
