"""Settings of the interpreter and of libraries follow the driver."""

import importlib.util

import pytest

from tests.support import require


def test_each_call_has_the_state_of_its_own_moment(local):
    local.run_quietly("""
        import decimal, logging
        start()

        def look():
            return os.environ.get("STEP"), os.getcwd(), sys.argv[:], decimal.getcontext().prec, logging.root.level

        made = []
        for step in range(400):
            if step % 20 == 0:  # in between, calls come in numbers
                os.mkdir(folder := f"run-{step}")
                [
                    lambda: os.environ.update(STEP=str(step)),
                    lambda: os.chdir(folder),
                    lambda: sys.argv.append(folder),
                    lambda: setattr(decimal.getcontext(), "prec", step + 1),
                    lambda: logging.root.setLevel(step // 10),
                    lambda: os.environ.pop("STEP"),
                ][step // 20 % 6]()
            made.append((remote_call(look, ANY), look()))
        assert [future.result() for future, _ in made] == [expected for _, expected in made]
    """)


@pytest.mark.slow
def test_later_workers_new_runners_and_nested_calls_follow_too(local):
    local.run_quietly("""
        start(1)
        os.environ["STEP"] = "1"
        everywhere(lambda: globals().update(SEEN=os.environ["STEP"]))
        os.environ["STEP"] = "2"
        start(1)
        error_of(remote_call_fetch, os._exit, 2, 1)
        assert everywhere(lambda: (SEEN, os.environ["STEP"])) == {2: ("1", "2"), 3: ("1", "2")}
        os.environ["STEP"] = "3"
        assert remote_call_fetch(lambda: remote_call_fetch(os.getenv, 3, "STEP"), 2) == "3"
        os.environ["STEP"] = "4"
        assert remote_keep(os.getenv, 3, "STEP").get() == "4"
    """)


@pytest.mark.slow
def test_what_the_manager_set_stays(both):
    both.write({"own/name": "own", "other/name": "other"})
    both.run_quietly("""
        start(1, env={"GIVEN": "manager"}, setup="export LOADED=setup", cwd=os.path.abspath("own"))
        os.environ.update(GIVEN="7", LOADED="7", FREE="7")
        os.chdir("other")
        got = one(lambda: [*map(os.getenv, ("GIVEN", "LOADED", "FREE")), open("name").read()])
        assert got == ["manager", "setup", "7", "own"], got
    """)


@pytest.mark.slow
def test_devices_thread_counts_and_the_schedulers_variables_stay(local):
    local.run_quietly("""
        start(1, gpus=1)
        names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_JOB_ID"
        os.environ.update(dict.fromkeys(names, "7"))
        assert one(lambda: list(map(os.getenv, names))) == ["0", "1", None]
    """)


@pytest.mark.slow
def test_what_everywhere_set_stays_until_the_script_sets_it(local):
    local.run_quietly("""
        import numpy as np, warnings
        start()
        everywhere(np.seterr, over="raise")
        everywhere(warnings.simplefilter, "error", UserWarning)
        np.seterr(divide="ignore")
        warnings.simplefilter("ignore", FutureWarning)
        assert fetch(np.geterr) == np.geterr() | {"over": "raise"}
        assert type(error_of(fetch, warnings.warn, "loud")) is UserWarning
        np.seterr(over="ignore")
        warnings.simplefilter("ignore")
        assert fetch(np.geterr) == np.geterr() and fetch(warnings.warn, "quiet") is None
    """)


@pytest.mark.slow
def test_a_folder_that_a_worker_lacks_fails_only_relative_paths(project):
    project.run("""
        group = add_workers(LocalManager(2, python=far().python))
        os.mkdir("run-2")
        os.chdir("run-2")
        assert pmap(abs, range(-20, 0)) and everywhere(abs, 1)
        error = str(error_of(fetch, pathlib.Path("out.txt").write_text, group, "lost"))
        assert f"{os.getcwd()}, which this worker cannot enter" in error and "cwd=" in error
    """)


@pytest.mark.slow
def test_a_module_is_imported_in_the_state_in_which_the_script_imported_it(both):
    both.write({
        "settings.py": "RATE = 1",
        "model.py": "import os, settings\nSEEN = settings.RATE, os.getenv('MODE'), open('name').read()",
        "name": "first",
        "other/name": "second",
    })  # fmt: skip
    both.run_quietly("""
        import settings
        settings.RATE, os.environ["MODE"] = 2, "a"
        import model
        settings.RATE, os.environ["MODE"] = 3, "b"
        os.chdir("other")
        start()
        got = one(lambda: (model.SEEN, settings.RATE, os.getenv("MODE"), open("name").read()))
        assert got == ((2, "a", "first"), 3, "b", "second"), got
    """)


@pytest.mark.slow
def test_options_of_libraries_follow_and_none_is_imported_for_that(both):
    both.run_quietly("""
        import matplotlib, pandas, sklearn
        start(1)
        pandas.set_option("display.precision", 2)
        sklearn.set_config(transform_output="pandas")
        matplotlib.rcParams.update({"lines.linewidth": 7, "backend": "pdf"})
        assert one(lambda: {"matplotlib", "numpy", "pandas", "sklearn"} & sys.modules.keys()) == set()

        def look():
            import matplotlib, pandas, sklearn
            style = dict.get(matplotlib.rcParams, "backend") == "pdf", matplotlib.rcParams["lines.linewidth"]
            return pandas.get_option("display.precision"), sklearn.get_config()["transform_output"], *style

        assert one(look) == (2, "pandas", False, 7)
        pandas.reset_option("display.precision")
        with sklearn.config_context(transform_output="default"), matplotlib.rc_context({"lines.linewidth": 3}):
            assert one(look) == (6, "default", False, 3)
    """)


def test_joblib_tasks_have_the_callers_settings_though_callbacks_send_them(local):
    local.run_quietly("""
        import joblib, numpy as np
        start()
        with joblib.parallel_config(backend="workers"), np.errstate(divide="raise"):
            got = joblib.Parallel(batch_size=1)(joblib.delayed(np.geterr)() for _ in range(40))
        assert {errors["divide"] for errors in got} == {"raise"}
    """)


def test_a_filter_needs_no_import_and_does_not_break_one(local):
    local.write(
        {"noisy.py": "import warnings\nclass Odd(UserWarning): pass\nwarnings.warn('on import', FutureWarning)"}
    )
    printed = local.run("""
        import warnings
        start(1)
        class Own(UserWarning): pass
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", Own)
        assert fetch(lambda: warnings.warn("mine", Own)) is None
        assert fetch(lambda: __import__("noisy").Odd.__name__) == "Odd"
        assert type(error_of(fetch, warnings.warn, "other")) is UserWarning
    """)
    assert "mine" not in printed


def test_a_call_without_workers_has_the_callers_settings(local):
    local.run_quietly("""
        import decimal
        decimal.getcontext().prec = 3
        assert str(remote_call(lambda: decimal.Decimal(1) / 3, ANY).result()) == "0.333"
    """)


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["", "123"])
def test_all_workers_hash_strings_alike(local, seed):
    local.run_quietly(
        f"""
        start(1), start(1), start(1, setup="true")
        error_of(remote_call_fetch, os._exit, 2, 1)
        hashes = {{*everywhere(hash, "odd").values(), Registry("runs").submit(LocalManager(1), hash, "odd").result()}}
        assert len(hashes) == 1 and ({not seed} or hashes == {{hash("odd")}})
        """,
        PYTHONHASHSEED=seed,
    )


@pytest.mark.parametrize(("seed", "notices"), [("", 0), ("5", 1)])
def test_a_worker_that_is_started_by_hand_hashes_alike_or_is_named(local, seed, notices):
    printed = local.run(f"""
        import subprocess
        from managers import ExternalManager
        start(1)
        with Cluster(listen="127.0.0.1") as cluster:
            group = add_workers(manager := ExternalManager())
            env = {{name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}}
            env |= {{"PYTHONHASHSEED": {seed!r}}} if {seed!r} else {{}}
            argv = [sys.executable, "-c", f"import workers; workers.start_worker({{manager.address!r}})"]
            worker = subprocess.Popen(argv, stdin=subprocess.PIPE, env=env, text=True)
            print(manager.cookie, file=worker.stdin, flush=True)
            by_hand = remote_call_fetch(hash, group, "odd")
        worker.wait()
        assert (by_hand == fetch(hash, "odd")) == {not notices}
    """)
    assert printed.count("hashes strings differently") == notices


@pytest.mark.slow
def test_torch(both):
    require(importlib.util.find_spec("torch"), "needs PyTorch: pip install torch")
    both.run_quietly("""
        start(1)

        def draw(_):
            import torch
            return torch.rand(1).item()

        first = run(draw, range(6), seed=1)
        assert first == run(draw, range(6), seed=1) and len(set(first)) == 6

        import torch
        torch.set_default_dtype(torch.float64)
        generator, table = torch.Generator().manual_seed(3), torch.ones(1000, 1000)

        def look(row):
            return torch.rand(1, generator=generator), torch.is_grad_enabled(), row.untyped_storage().nbytes(), row[:2]

        with torch.no_grad():
            draws, grads, sizes, parts = zip(*run(look, table[:3]))
        assert len({draw.item() for draw in (*draws, torch.rand(1, generator=generator))}) == 4
        assert draws[0].dtype == torch.float64 and not any(grads)
        assert set(sizes) == {8000} and {part.untyped_storage().nbytes() for part in parts} == {16}
    """)
