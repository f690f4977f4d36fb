"""Sites with limits, defaults and rules of their own."""

import os
import shutil
import time

import pytest

from managers import SlurmManager
from tests.managers.slurm.support import every_mode, wrap_commands
from tests.support import wait_until
from workers import LaunchError, Registry, add_workers, pmap, remote_call, remote_call_fetch, worker_info
from workers.observe.notices import flush_notices

STRICT = ("--dbd", "--set", "AccountingStorageEnforce=limits", "--set", "MaxArraySize=4", "--set", "MessageTimeout=3")


@pytest.fixture
def strict(use_slurm):
    """Arrays have at most 4 elements. `.allow(n)` limits the queued jobs."""
    lab = use_slurm(*STRICT)

    def allow(count):
        lab.run("sacctmgr", "-i", "modify", "user", "root", "set", f"MaxSubmitJobs={count}", check=False)
        shown = f"MaxSubmitJobs={count}(" if count > 0 else "MaxSubmitJobs= "
        wait_until(
            lambda: shown in lab.run("scontrol", "-o", "show", "assoc_mgr", "users=root").partition("UserName=root")[2]
        )

    lab.allow = allow
    allow(-1)
    return lab


def said(capfd):
    flush_notices()
    return capfd.readouterr().err


@pytest.mark.parametrize(("allowed", "limit", "jobs"), [(-1, "MaxArraySize", 4), (3, "AssocMaxSubmitJobLimit", 2)])
def test_a_detached_map_fits_itself_to_the_limit(strict, tmp_path, capfd, allowed, limit, jobs):
    strict.allow(allowed)
    job = Registry(tmp_path / "runs").map(SlurmManager(2), abs, range(-40, 0))
    assert job.result(90) == list(range(40, 0, -1))
    assert len({item.id for item in job.status().items}) == jobs
    assert said(capfd).count(limit) == 1


def test_workers_come_in_several_arrays_where_one_may_not_hold_them(strict, cluster):
    assert len(add_workers(SlurmManager(5, "array"))) == 5


def test_a_group_that_adapts_takes_the_room_that_there_is(strict, cluster, tmp_path, capfd):
    strict.allow(4)
    other = strict.submit("--hold")
    group = add_workers(SlurmManager(1)).adapt(1, 8)

    def wait():
        while not (tmp_path / "go").exists():
            time.sleep(0.05)

    calls = [remote_call(wait, group) for _ in range(8)]
    wait_until(lambda: len(group) == 3, 60)
    strict.run("scancel", other)
    wait_until(lambda: len(group) == 4, 60)
    (tmp_path / "go").touch()
    assert [call.result(60) for call in calls] == [None] * 8
    assert (text := said(capfd)).count("AssocMaxSubmitJobLimit") == 1 and "Could not start" not in text


def test_a_fixed_number_of_workers_over_the_limit_is_refused(strict, cluster):
    strict.allow(2)
    with pytest.raises(LaunchError, match=r"(?s)AssocMaxSubmitJobLimit.*mode='sbatch'.*room for 2"):
        add_workers(SlurmManager(4, "array"))
    strict.wait_until_empty()


def first_time(folder, lines):
    return f"if mkdir '{folder}/once' 2>/dev/null; then {lines}; fi"


def stalled(lab, folder, name):
    """The controller reads the first request only after its sender has given up."""
    pid = lab.controller_pid
    run = f'kill -STOP {pid}; {shutil.which(name)} "$@"; code=$?; kill -CONT {pid}; exit $code'
    return wrap_commands(folder, **{name: f'case "$*" in *--test-only*) ;; *) {first_time(folder, run)};; esac'})


@every_mode
def test_a_job_that_was_accepted_too_late_is_not_doubled(strict, cluster, tmp_path, mode):
    bin_dir = stalled(strict, tmp_path, "srun" if mode == "srun" else "sbatch")
    group = add_workers(SlurmManager(2, mode, bin_dir=bin_dir))
    assert pmap(abs, [-1, -2]) == [1, 2] and (tmp_path / "once").exists()
    wait_until(lambda: set(strict.queue()) == {worker_info(id).job for id in group}, 30)
    assert ("try2" in " ".join(strict.queue("%j"))) == (mode == "srun")


def test_a_job_that_runs_while_its_srun_still_waits_for_the_answer_is_not_taken(slurm, cluster, tmp_path):
    asked, squeue = tmp_path / "asked", shutil.which("squeue")
    unheard = f"""
        for word; do case $word in --job-name=*) name=$word;; esac; done
        {shutil.which("sbatch")} --quiet "$name" --output=/dev/null --wrap='sleep 100'
        until {squeue} --noheader --states=RUNNING | grep -q .; do sleep 0.05; done
        : > {asked}; until [ "$(wc -l < {asked})" -ge 3 ]; do sleep 0.05; done
        echo 'srun: error: Unable to allocate resources: Socket timed out on send/recv operation' >&2; exit 1"""
    srun = f'case "$*" in *--test-only*) ;; *) {first_time(tmp_path, unheard)};; esac'
    (worker,) = add_workers(SlurmManager(1, bin_dir=wrap_commands(tmp_path, srun=srun, squeue=f"echo >> {asked}")))
    wait_until(lambda: slurm.queue() == [worker_info(worker).job], 30)
    assert "try2" in slurm.queue("%j")[0]


@pytest.mark.parametrize("arrives", [True, False])
def test_a_detached_job_runs_once_after_a_timeout(strict, tmp_path, arrives):
    lost = first_time(tmp_path, "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1")
    bin_dir = stalled(strict, tmp_path, "sbatch") if arrives else wrap_commands(tmp_path, sbatch=lost)
    job = Registry(tmp_path / "runs").run(SlurmManager(bin_dir=bin_dir), f"echo ran >> {tmp_path}/runs.txt")
    assert job.result(60) == 0
    strict.wait_until_empty()
    assert (tmp_path / "runs.txt").read_text() == "ran\n"


def test_a_controller_that_never_answers_is_given_up(slurm, cluster, tmp_path):
    silent = f"echo >> {tmp_path}/tries; echo 'srun: error: Socket timed out on send/recv operation' >&2; exit 1"
    with pytest.raises(LaunchError, match="Socket timed out"):
        add_workers(SlurmManager(1, bin_dir=wrap_commands(tmp_path, srun=silent)))
    assert (tmp_path / "tries").read_text() == "\n" * 3


def test_sbatch_variables_hold_for_srun_unless_overruled(slurm, cluster, monkeypatch):
    for name, value in {"PARTITION": "short", "ACCOUNT": "lab", "TIMELIMIT": "3", "MEM_PER_NODE": "300"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    add_workers(SlurmManager(1))
    add_workers(SlurmManager(2, partition="spot", memory="150M", options="-A other"))
    add_workers(SlurmManager(1, prefix="export SBATCH_ACCOUNT=loaded"))
    assert sorted(slurm.queue("%P %a %l %m")) == [
        "short lab 3:00 300M",
        "short loaded 3:00 300M",
        "spot other 3:00 150M",
    ]


NO_MEM = """case " $* " in *" --mem="[1-9]*) echo "${0##*/}: error: not like that here" >&2; exit 1;; esac"""


@every_mode
def test_memory_is_asked_by_cpu_where_the_site_refuses_it_by_node(slurm, cluster, tmp_path, mode):
    bin_dir = wrap_commands(tmp_path, sbatch=NO_MEM, srun=NO_MEM)
    worker = add_workers(SlurmManager(1, mode, cpus=2, memory="600M", bin_dir=bin_dir))[0]
    assert "MinMemoryCPU=300M" in slurm.run("scontrol", "show", "job", worker_info(worker).job)


def test_so_it_is_for_a_detached_job(slurm, tmp_path):
    manager = SlurmManager(memory="600M", bin_dir=wrap_commands(tmp_path, sbatch=NO_MEM))
    assert Registry(tmp_path / "runs").submit(manager, os.getenv, "SLURM_MEM_PER_CPU").result(60) == "600"


OVER = [
    (1, {"partition": "short", "time": "2h"}, "short allows 0:05:00; you asked for 2:00:00"),
    (1, {"cpus": 9}, "main allows 8 CPUs on a node; you asked for 9"),
    (30, {}, "main allows 24 CPUs in a job; you asked for 30"),
    (1, {"memory": "5G"}, "main allows 4000M of memory on a node; you asked for 5120M"),
    (1, {"gpus": 3}, "main allows 2 GPUs on a node; you asked for 3"),
    (4, {"options": "-N4"}, "main allows 3 nodes; you asked for 4"),
]


@pytest.mark.parametrize("mode", ["srun", "sbatch"])
@pytest.mark.parametrize(("count", "options", "text"), OVER)
def test_a_partitions_limit_is_named(slurm, cluster, mode, count, options, text):
    with pytest.raises(LaunchError, match=text):
        add_workers(SlurmManager(count, mode, **options))
    slurm.wait_until_empty()


def test_it_is_named_for_a_detached_job_too(slurm, tmp_path):
    job = Registry(tmp_path / "runs").submit(SlurmManager(**OVER[0][1]), abs, 1)
    with pytest.raises(LaunchError, match=OVER[0][2]):
        job.result(30)


def test_a_job_that_an_administrator_holds_fails(slurm, cluster):
    group = add_workers(SlurmManager(1, "sbatch", options="--begin=now+600"), min_workers=0)
    wait_until(slurm.queue)
    slurm.run("scontrol", "hold", *slurm.queue())
    with pytest.raises(LaunchError, match="JobHeldAdmin"):
        group.wait(1, timeout=60)


def test_a_newer_slurm_gets_the_flags_that_it_needs(slurm, cluster, tmp_path):
    """Only the version that it reports is newer. The wrapper keeps what it was given."""
    sbatch = f'printf "%s\\n" "$@" > {tmp_path}/given; cat >> {tmp_path}/given; exit 1'
    bin_dir = wrap_commands(tmp_path, sinfo='[ "$1" != --version ] || exec echo slurm 25.05.3', sbatch=sbatch)
    manager = SlurmManager(1, bin_dir=bin_dir, template=lambda _, run: f"#SBATCH --get-user-env=L\n{run}\n")
    with pytest.raises(LaunchError):
        add_workers(manager)
    assert {"--oom-kill-step=0", "#SBATCH --get-user-env"} <= set((tmp_path / "given").read_text().splitlines())
    assert remote_call_fetch(os.getenv, add_workers(SlurmManager(1))[0], "SLURM_OOM_KILL_STEP") == "0"


@pytest.mark.parametrize("reason", ["PartitionNodeLimit", "InvalidAccount"])
def test_a_reason_that_can_pass_is_waited_out(slurm, cluster, tmp_path, reason):
    squeue = f"""{shutil.which("squeue")} "$@" | sed 's/|BeginTime|/|{reason}|/'; exit"""
    manager = SlurmManager(1, "sbatch", options="--begin=now+600", bin_dir=wrap_commands(tmp_path, squeue=squeue))
    with pytest.raises((TimeoutError, LaunchError), match=f"timed out.* is queued: .*{reason}"):
        add_workers(manager, timeout=4)
