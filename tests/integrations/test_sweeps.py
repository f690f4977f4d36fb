"""Real Hydra with `hydra/launcher=workers`, and real Optuna."""

import json
import subprocess
import sys

import pytest

from tests.support import alive, run_script, wait_until, write_script

APP = """
    import json, logging, os, sys, threading
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("twice", lambda x: x * 2)

    @hydra.main(version_base="1.3", config_path=".", config_name="config")
    def main(cfg):
        logging.getLogger("app").info("fitting %s", cfg.x)
        if cfg.x == "crash":
            os._exit(9)
        if cfg.x == "hang":
            threading.Event().wait()
        facts = {"y": 1 / cfg.x and cfg.y, "pid": os.getpid(), "job": os.environ.get("SLURM_JOB_ID")}
        with open(HydraConfig.get().runtime.output_dir + "/facts.json", "w") as file:
            json.dump(facts | {"cwd": os.getcwd(), "A": os.environ.get("A"), "ours": "workers" in sys.modules}, file)

    if __name__ == "__main__":
        main()
"""


@pytest.fixture
def multirun(tmp_path):
    if sys.version_info >= (3, 14):
        pytest.skip("Hydra 1.3 cannot build its own command line on this Python")
    write_script(tmp_path, APP, "app.py")
    (tmp_path / "config.yaml").write_text("x: 1\ny: ${twice:${x}}\n")

    def run(*words, status=0, launcher="workers"):
        argv = [sys.executable, "app.py", "--multirun", f"hydra/launcher={launcher}", "hydra.sweep.dir=out", *words]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        assert done.returncode == status, done.stdout + done.stderr
        files = sorted(tmp_path.glob("out/*/facts.json"))
        facts = {int(file.parent.name): json.loads(file.read_text()) for file in files}
        wait_until(lambda: not any(alive(one["pid"]) for one in facts.values()))
        return facts, done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_all_batches_of_a_sweep_run_on_the_same_workers(multirun, tmp_path):
    settings = ["hydra.launcher.n=2", "+hydra.launcher.env={A:a}", "hydra.sweeper.max_batch_size=2"]
    facts, output = multirun("x=1,2,3,4,5", "hydra.job.chdir=true", *settings)
    assert [one["y"] for one in facts.values()] == [2, 4, 6, 8, 10]
    assert len({one["pid"] for one in facts.values()}) <= 2
    for number, one in facts.items():
        assert (one["cwd"], one["A"]) == (str(tmp_path / "out" / str(number)), "a")
        [line] = (tmp_path / "out" / str(number) / "app.log").read_text().splitlines()
        assert line.endswith(f"fitting {number + 1}") and output.count(f"fitting {number + 1}") == 1
    assert "hpc-workers:" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "complaint"), [(0, "in main"), ("crash", "exited with code 9"), ("hang", "timeout of 3")]
)
def test_a_job_that_fails_is_named_and_stops_no_other(multirun, x, complaint):
    facts, output = multirun(f"x={x},2", "hydra.launcher.n=1", "hydra.launcher.timeout=3s", status=1)
    assert list(facts) == [1] and f"overrides: ['x={x}']" in output and complaint in output


@pytest.mark.slow
def test_mistakes_in_the_settings(multirun):
    assert "Did you mean SlurmManager" in multirun("hydra.launcher.manager=slrum", status=1)[1]
    assert "has no option 'memory'" in multirun("hydra.launcher.memory=1G", status=1)[1]
    assert "not both" in multirun("hydra.launcher.manager=local", "hydra.launcher.queue=gpu", status=1)[1]


def test_other_launchers_do_not_load_us(multirun):
    assert multirun(launcher="basic")[0][0]["ours"] is False


def test_on_slurm(slurm, multirun):
    facts, _ = multirun("x=1,2,3", "hydra.launcher.manager=slurm", "hydra.launcher.n=1", "hydra.launcher.time=5m")
    [job] = {one["job"] for one in facts.values()}
    assert job and len(facts) == 3
    slurm.wait_until_empty()


@pytest.mark.slow
def test_a_trial_that_would_lose_its_parameters_raises(tmp_path):
    source = """
        import optuna, pytest
        from workers import WorkersError, add_workers, pmap
        add_workers(1)

        def suggested(storage):
            study = optuna.create_study(storage=storage)
            pmap(lambda trial: trial.suggest_int("x", 0, 9), [study.ask(), study.ask()])
            return [list(trial.params) for trial in study.trials]

        assert suggested("sqlite:///study.db") == [["x"], ["x"]]
        with pytest.raises(WorkersError, match="would never reach yours"):
            suggested(None)
    """
    run_script(tmp_path, source)
