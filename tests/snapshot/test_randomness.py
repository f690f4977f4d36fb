"""No two calls or items draw the same numbers, unless the serial script would."""

import pytest

GENERATORS = {
    "Generator": ("np.random.default_rng(7)", "rng.random()"),
    "RandomState": ("np.random.RandomState(7)", "rng.normal()"),
    "Random": ("random.Random(7)", "rng.gauss()"),
    "method": ("np.random.default_rng(7).normal", "rng()"),
    "spawn": ("np.random.default_rng(7)", "rng.spawn(1)[0].random()"),
    "frozen": ("__import__('scipy.stats').stats.multivariate_normal(seed=7)", "rng.rvs()"),
}


@pytest.mark.slow
@pytest.mark.parametrize("home", ["script", "module"])
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_named_generator_gives_each_call_and_item_its_own_stream(local, kind, home):
    make, draw = GENERATORS[kind]
    code = f"import random, numpy as np; rng = {make}\ndef sample(_=None): return {draw}\n"
    local.write({"model.py": code})
    local.run_quietly(f"""
        def fresh():
            if {home == "module"}:
                return importlib.reload(importlib.import_module("model")).sample
            exec({code!r}, globals())
            return sample

        def draws(batch_size):
            f = fresh()
            assert fetch(abs, 1)
            return [fetch(f) for _ in range(5)] + run(f, range(30), batch_size=batch_size)

        start(1)
        alone = draws(7)
        assert len(set(alone)) == 35 and alone[0] == fresh()()
        start(2)
        assert draws(1) == alone == draws("auto")
    """)


@pytest.mark.slow
def test_a_job_draws_the_same_in_any_chunks(detached):
    detached.write({"model.py": "import random\nrng = random.Random(1)\ndef sample(): return rng.random()"})
    source = """
        import model, numpy as np
        rng = np.random.default_rng(7)
        sample = lambda _: (rng.random(), model.sample())
        start()
        got = run(sample, range(12), chunk_size=int(os.environ["CHUNK"]))
        assert len({number for pair in (*got, sample(0)) for number in pair}) == 26
        print(got, file=sys.stderr)
    """
    assert detached.run(source, CHUNK="5") == detached.run(source, CHUNK="12")


@pytest.mark.slow
def test_closures_and_methods_of_items(both):
    both.run_quietly("""
        import numpy as np
        rng = np.random.default_rng(7)
        start()

        def sampler(seed):
            own = np.random.default_rng(seed)
            return lambda: own.random()

        class Walker:
            def step(self):
                return rng.random()

        assert run(lambda f: f(), list(map(sampler, range(40)))) == [sampler(seed)() for seed in range(40)]
        steps = run(lambda walker: walker.step(), [Walker() for _ in range(40)])
        assert len({*steps, rng.random()}) == 41
    """)


@pytest.mark.slow
def test_seeding_again_starts_again_and_the_scripts_own_draws_repeat_nothing(local):
    local.run_quietly("""
        import random, numpy as np
        start()
        for rng in (random.Random(), np.random.RandomState()):
            for seed in (0, 0, 1):
                rng.seed(seed)
                assert fetch(lambda: rng.random()) == type(rng)(seed).random() != rng.random()
        rng, drawn = np.random.default_rng(1), []
        for _ in range(5):
            drawn += list(fetch(lambda: rng.random(10)))
            rng.random()
        assert len(set(drawn)) == 50
    """)


@pytest.mark.slow
def test_the_global_generators_are_the_workers_own(both):
    both.run_quietly("""
        import scipy.stats
        from random import gauss
        normal, joint = scipy.stats.norm(), scipy.stats.multivariate_normal()
        start()
        draws = run(lambda _: (normal.rvs(), joint.rvs(), gauss()), range(8))
        assert len({number for three in draws for number in three}) == 24
        assert run(lambda _: normal.rvs(), range(4), seed=1) == run(lambda _: normal.rvs(), range(4), seed=1)
    """)


@pytest.mark.slow
def test_everywhere_sets_all_workers_up_alike_and_joblib_is_reproducible(local):
    local.run_quietly("""
        import joblib, numpy as np
        start()
        rng = np.random.default_rng(7)
        assert len(set(everywhere(lambda: rng.random()).values())) == 1
        runs = []
        for _ in range(2):
            rng = np.random.default_rng(7)
            with joblib.parallel_config(backend="workers"):
                runs.append(joblib.Parallel()(joblib.delayed(lambda: rng.random())() for _ in range(200)))
        assert runs[0] == runs[1] and len(set(runs[0])) == 200
    """)


@pytest.mark.parametrize(
    "work",
    [
        "[fetch(lambda given: given.random(), rng) for _ in range(3)]",
        "run(lambda given: given.random(), [rng] * 20)",
        "run(lambda pair: pair[0].random(), ((rng, n) for n in range(20)))",
        "run(functools.partial(lambda given, n: time.sleep(0.05) or given.random(), rng), range(8))",
        "run(lambda made: time.sleep(0.05) or made.draw(), [model.make() for _ in range(8)])",
    ],
)
def test_items_draw_apart_wherever_the_generator_sits(both, work):
    both.write({
        "model.py": """
            import random
            HIDDEN = {"one": {"rng": random.Random(1)}}
            class Thing:
                def draw(self): return HIDDEN["one"]["rng"].random()
            def make(): return Thing()
        """
    })  # fmt: skip
    both.run_quietly(f"""
        import functools, model, time, numpy as np
        rng = np.random.default_rng(7)
        start()
        drawn = [*{work}, rng.random(), model.make().draw()]
        assert len(set(drawn)) == len(drawn), drawn
    """)


def test_generators_that_are_each_item_has_for_itself_are_left_alone(both):
    both.run_quietly("""
        import numpy as np
        start()
        rng, draw = np.random.default_rng(7), lambda given: given.random()
        assert run(draw, rng.spawn(9)) == list(map(draw, np.random.default_rng(7).spawn(9)))
        assert len(set(run(draw, [np.random.default_rng(0) for _ in range(9)]))) == 1
        assert run(lambda given: 1, [rng] * 9) == [1] * 9
    """)


@pytest.mark.slow
def test_an_item_that_runs_again_draws_the_same(local):
    local.run_quietly("""
        import numpy as np
        start()
        rng = np.random.default_rng(7)

        def flaky(n, given):
            drawn = rng.random(), given.random()
            if not os.path.exists(mark := f"tried-{n}"):
                pathlib.Path(mark).write_text(repr(drawn))
                raise ValueError
            return pathlib.Path(mark).read_text() == repr(drawn)

        assert all(run(flaky, range(20), np.random.default_rng(1).spawn(20), retries=1))
    """)
