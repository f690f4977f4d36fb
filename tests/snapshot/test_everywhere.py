"""One ordinary script with all kinds of state, in every place."""

FILES = {
    "settings.py": """
        import pathlib, sys
        RATE, OPTIONS, MISSING = 1, {"offset": 0}, object()
        SIZE = int(sys.argv[1])
        def parameters():
            return (pathlib.Path(__file__).parent / "params.yaml").read_text()
    """,
    "params.yaml": "depth: 3",
    "run-2/input.txt": "new",
}


def test_an_ordinary_script_gets_its_own_answers(anywhere):
    anywhere.write(FILES)
    anywhere.run_quietly("""
        import decimal, logging, warnings
        import numpy as np
        sys.argv[1:] = ["64"]
        import settings
        rng, NOTHING = np.random.default_rng(7), object()
        os.environ["EARLY"] = "a"
        start()
        os.environ["LATE"] = "b"
        os.chdir("run-2")
        settings.RATE, settings.OPTIONS["offset"] = 10, 5
        decimal.getcontext().prec = 5
        np.seterr(divide="raise")
        warnings.simplefilter("error", DeprecationWarning)
        logging.getLogger("fit").setLevel(logging.DEBUG)
        sys.setrecursionlimit(5000)
        out = np.memmap("out.dat", "f8", "w+", shape=4)

        def look():
            return (
                settings.SIZE, settings.RATE, settings.OPTIONS, settings.parameters(), settings.MISSING, NOTHING,
                os.environ["EARLY"], os.environ["LATE"], pathlib.Path("input.txt").read_text(), sys.argv,
                decimal.Decimal(1) / 3, type(error_of(np.divide, 1.0, 0)), sys.getrecursionlimit(),
                type(error_of(warnings.warn, "old", DeprecationWarning)), logging.getLogger("fit").level,
            )

        def work(n):
            out[n] = n + 1
            return look(), rng.random(), hash("odd")

        looks, draws, hashes = zip(*run(work, range(4)))
        assert looks == (look(),) * 4, looks
        assert len({*draws, rng.random()}) == 5
        assert len(set(hashes)) == 1 and list(out) == [1, 2, 3, 4]
    """)
