"""Workers join in every mode and get what was asked for."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from managers import SlurmManager
from tests.managers.slurm.support import driver, every_mode, modes, wrap_commands
from tests.support import run_script, wait_until, write_script
from workers import Cluster, LaunchError, add_workers, pmap, remote_call_fetch, time_left, worker_info, worker_logs

AWKWARD = "a b 'c' \"d\" $HOME `id` %j * \\ #\nsecond line"


def variables(worker, *names):
    return remote_call_fetch(lambda: [os.environ.get(name) for name in names], worker)


@every_mode
def test_one_submission_gives_all_workers_and_leaves_nothing(slurm, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with Cluster():
        ids = add_workers(SlurmManager(3, mode, cpus=5, memory="500M", time="30m", partition="main"))
        assert pmap(lambda x: x * x, range(50)) == [x * x for x in range(50)]
        assert sorted(variables(id, "SLURMD_NODENAME")[0] for id in ids) == ["n1", "n2", "n3"]
        assert {worker_info(id).job for id in ids} == set(slurm.queue())
        assert set(slurm.queue("%l")) == {"30:00"}
        assert len(set(slurm.queue("%F"))) == 1
        assert variables(ids[0], "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS") == ["5", "5"]
        assert 1700 < remote_call_fetch(time_left, ids[0]) <= 1800
    slurm.wait_until_empty()
    assert not [path for path in tmp_path.rglob("*") if "log" in path.suffix]


@every_mode
def test_text_stays_text_and_the_users_settings_win(slurm, cluster, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "from-the-profile")
    monkeypatch.setenv("SBATCH_PARTITION", "main")
    folder, comment = tmp_path / AWKWARD, AWKWARD.replace("\n", " ")
    folder.mkdir()
    manager = SlurmManager(
        2,
        mode,
        cwd=folder,
        env={"TEXT": AWKWARD, "OMP_NUM_THREADS": 7},
        setup=["cat", "export FROM_SETUP=$(pwd | wc -l)"],
        options=[f"--comment={comment}"],
        partition="short",
    )
    worker = add_workers(manager)[0]
    assert variables(worker, "TEXT", "OMP_NUM_THREADS", "FROM_SETUP") == [AWKWARD, "7", "2"]
    assert remote_call_fetch(os.getcwd, worker) == str(folder)
    assert set(slurm.queue("%P %k")) == {f"short {comment}"}
    assert "from-the-profile" not in slurm.queue("%j")
    assert 240 < remote_call_fetch(time_left, worker) <= 300, "the partition's own limit"


@pytest.mark.parametrize(
    ("mode", "asked"),
    [("srun", {"gpus": 1}), ("sbatch", {"gpus": 1}), ("array", {"gpus": 1}), ("srun", {"options": "--gres=gpu:2"})],
)
def test_each_worker_has_its_own_gpu(slurm, cluster, mode, asked):
    ids = add_workers(SlurmManager(2, mode, **asked))
    assert sorted(variables(id, "CUDA_VISIBLE_DEVICES")[0] for id in ids) == ["0", "1"]


@pytest.mark.parametrize(
    "launcher", [pytest.param("", marks=pytest.mark.long), "srun --ntasks=1 --nodes=1"], ids=["batch shell", "step"]
)
def test_inside_an_allocation(slurm, tmp_path, launcher):
    source = """
        import os
        from managers import SlurmManager
        from workers import LaunchError, add_workers, remote_call_fetch, time_left

        def seen(name, ids):
            return {remote_call_fetch(os.getenv, id, name) for id in ids}

        own = {os.environ["SLURM_JOB_ID"]}
        ids = add_workers(SlurmManager())
        assert len(ids) == 3 and seen("SLURM_JOB_ID", ids) == own
        assert len(seen("SLURMD_NODENAME", ids)) == 2 and seen("OMP_NUM_THREADS", ids) == {"2"}
        assert 500 < remote_call_fetch(time_left, ids[0]) <= 600
        assert seen("SLURM_JOB_ID", add_workers(SlurmManager(1))) == own
        ids.close()
        for options in {"partition": "short"}, {"mode": "sbatch", "memory": "100M"}, {"mode": "array"}:
            assert not seen("SLURM_JOB_ID", add_workers(SlurmManager(2, **options))) & own
        try:
            add_workers(SlurmManager(99))
        except LaunchError as error:
            print(error)
    """
    command = (
        f"{launcher} {sys.executable} {write_script(tmp_path, source)} >{tmp_path}/out 2>&1; echo $? >{tmp_path}/code"
    )
    slurm.submit("--nodes=2", "--ntasks=3", "--cpus-per-task=2", "--mem=900", "--time=10", command=command)
    wait_until(lambda: (tmp_path / "code").exists() and (tmp_path / "code").read_text(), 90)
    printed = (tmp_path / "out").read_text()
    assert (tmp_path / "code").read_text() == "0\n", printed
    assert "More processors requested" in printed
    assert "allocation is too small" in printed
    slurm.wait_until_empty()


def test_the_id_of_a_finished_job_in_the_environment_is_not_an_allocation(slurm, cluster, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "999999")
    (worker,) = add_workers(SlurmManager(1))
    assert [worker_info(worker).job] == slurm.queue()


@modes("srun", "sbatch")
def test_site_defaults_cannot_make_one_exit_end_the_rest(slurm, cluster, mode, monkeypatch):
    monkeypatch.setenv("SLURM_KILL_BAD_EXIT", "1")
    first, second = add_workers(SlurmManager(2, mode))
    task = int(variables(first, "SLURM_TASK_PID")[0])
    os.kill(task, signal.SIGKILL)
    wait_until(lambda: first not in cluster.worker_ids())
    assert remote_call_fetch(lambda: os.system("sleep 1"), second) == 0


@modes("srun", "array")
def test_a_queued_job_says_why_and_until_when(slurm, tmp_path, mode):
    source = f"""
        from managers import SlurmManager
        from workers import add_workers
        print("joined", len(add_workers(SlurmManager(2, "{mode}", options=["--begin=now+600"]))))
    """
    with driver(tmp_path, source) as process:
        process.await_text("BeginTime, estimated start 2")
        for job in slurm.queue():
            slurm.run("scontrol", "update", f"jobid={job}", "starttime=now")
        assert process.wait(40) == 0
        assert "joined 2" in process.printed()


@every_mode
def test_the_cookie_is_nowhere_to_be_seen(slurm, mode, tmp_path, capfd, monkeypatch):
    drawn, urandom = [], os.urandom
    monkeypatch.setattr(os, "urandom", lambda size: drawn.append(urandom(size)) or drawn[-1])

    class Telling(SlurmManager):
        def launch(self, request):
            cookies = [value.hex() for value in drawn if len(value) == 32]
            assert cookies
            self.secrets = [*cookies, *request.secret.splitlines()[-3:-1]]
            return super().launch(request)

    manager, failing = Telling(2, mode), Telling(2, mode, setup="set -x; env; false")
    with Cluster(log_dir=tmp_path):
        ids = add_workers(manager)
        with pytest.raises(LaunchError) as caught:
            add_workers(failing)
        seen = [slurm.run("scontrol", "show", "job", "--details"), manager.script(), repr(manager), worker_logs(ids[0])]
        for process in psutil.process_iter(["cmdline", "environ"]):
            seen.append(str(process.info))
    seen += [path.read_text() for path in [*tmp_path.rglob("*.log"), *slurm.folder.glob("log/*")]]
    everything = "\n".join([*seen, *capfd.readouterr(), str(caught.value)])
    assert not [secret for secret in manager.secrets + failing.secrets if secret in everything]


def test_noise_around_the_job_id_and_few_queries(slurm, cluster, tmp_path):
    noise = "echo 'Welcome to cluster 7'; echo 'quota: 12 of 100' >&2"
    commands = wrap_commands(tmp_path, sbatch=noise, squeue=f"echo >>{tmp_path}/queries")
    ids = add_workers(SlurmManager(6, "array", bin_dir=commands))
    assert sorted(worker_info(id).job for id in ids) == sorted(slurm.queue())
    queries = Path(tmp_path / "queries")
    queries.write_text("")
    pmap(os.system, ["sleep 1"] * 12)
    assert len(queries.read_text()) <= 2


def test_a_group_that_adapts_gets_a_job_for_each_worker(slurm, cluster):
    group = add_workers(SlurmManager(1))
    group.adapt(3, 3)
    wait_until(lambda: len(group) == 3)
    assert len({worker_info(id).job for id in group}) == 3
    group.adapt(1, 1)
    wait_until(lambda: len(slurm.queue()) == 1)


def test_a_site_variant_overrides_one_method(slurm, cluster):
    class SiteSlurm(SlurmManager):
        def resources(self, job):
            return [*super().resources(job), "--partition=short"]

    add_workers(SiteSlurm(1))
    add_workers(SiteSlurm(1, "sbatch"))
    assert slurm.queue("%P") == ["short", "short"]


def test_slurm_is_found_when_it_is_not_on_path(slurm, tmp_path):
    source = """
        from managers import SlurmManager
        from workers import add_workers, remote_call_fetch
        print(remote_call_fetch(abs, add_workers(SlurmManager(2, "sbatch"))[0], -3))
    """
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("sh", "bash", "mkdir", "rm", "tail", "id"):
        (tools / name).symlink_to(f"/bin/{name}")
    assert run_script(tmp_path, source, env=os.environ | {"PATH": str(tools)}).stdout == "3\n"


def test_one_task_of_several_cpus_is_pointed_out(slurm, tmp_path):
    script = write_script(
        tmp_path, "import managers, workers; print(len(workers.add_workers(managers.SlurmManager())))"
    )
    printed = slurm.run("srun", "--cpus-per-task=4", "sh", "-c", '"$0" "$1" 2>&1', sys.executable, script)
    assert printed.count("SlurmManager(cpus=1), or sbatch -n 4") == 1 and "1" in printed.splitlines()


@pytest.mark.parametrize(
    ("shape", "counts", "remark"),
    [
        ("--nodes=2 --exclusive", "16 16", ""),
        ("--nodes=1 --ntasks=2 --exclusive", "2 8", "this job has 8 CPUs, but its tasks use 2"),
        ("--ntasks=2 : --ntasks=3", "2 2 3", "this job is heterogeneous"),
    ],
)
def test_a_job_of_any_shape_is_filled_or_told_why_not(slurm, tmp_path, shape, counts, remark):
    source = """
        import os
        from managers import SlurmManager
        from workers import add_workers
        groups = [add_workers(manager) for manager in (SlurmManager(), SlurmManager(cpus=1))]
        if "SLURM_HET_SIZE" in os.environ:
            groups.append(add_workers(SlurmManager(3, options="--het-group=1")))
        print("workers:", *map(len, groups), flush=True)
    """
    command = f"{sys.executable} {write_script(tmp_path, source)} >{tmp_path}/out 2>&1; touch {tmp_path}/done"
    slurm.submit(*shape.split(), command=command)
    wait_until((tmp_path / "done").exists, 90)
    printed = (tmp_path / "out").read_text()
    assert f"workers: {counts}\n" in printed and remark in printed and ("this job" in printed) == bool(remark)
    slurm.wait_until_empty()


@pytest.mark.parametrize("mode", ["srun", "array"])
def test_a_folder_that_the_home_lacks_is_refused_before_the_queue(slurm, cluster, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(LaunchError, match="The working folder ~/no/such does not exist"):
        add_workers(SlurmManager(1, mode, cwd="~/no/such", options="--begin=now+3600"), timeout=30)
    assert not slurm.queue()
