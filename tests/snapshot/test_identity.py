"""Sentinels, caches, and globals that are named in strings."""

import pytest


def test_sentinels_stay_themselves_both_ways(both):
    both.write({"marks.py": "UNSET = object()\nclass Config:\n  AUTO = object()\ndef own(): return UNSET, Config.AUTO"})
    both.run_quietly("""
        import dataclasses, marks

        class Named:
            def __init__(self, name):
                self.name = name

        class Empty:
            pass

        MISSING, NAMED, EMPTY = object(), Named("NAMED"), Empty()
        start()
        known = lambda: [MISSING, NAMED, EMPTY, *marks.own(), dataclasses.MISSING]
        assert run(lambda value: known().index(value), known()) == list(range(6))
        assert run(lambda value: known().index(value[0]), ([value] for value in known())) == list(range(6))
        assert one(known) == known()
        nameless = object()
        assert fetch(lambda pair: pair[0], [nameless]) is nameless
    """)


def test_what_a_call_does_to_a_bare_object_does_not_last(local):
    local.run_quietly("""
        class Bag:
            pass

        BAG = Bag()
        start(1)
        fill = lambda: (dict(vars(BAG)), setattr(BAG, "text", "x"), BAG)
        for _ in range(2):
            before, _, filled = fetch(fill)
            assert before == {} == vars(BAG) and filled.text == "x"
    """)


@pytest.mark.slow
def test_a_stored_sentinel_is_the_next_scripts_own(detached):
    source = """
        MISSING = object()
        assert pmap(lambda _: MISSING, [0], journal="journal") == [MISSING]
        assert registry.submit(LocalManager(1), lambda: MISSING, name="one").result() is MISSING
    """
    detached.run_quietly(source)
    detached.run_quietly(source)


def test_a_cache_lasts_until_the_function_or_what_it_uses_changes(local):
    local.write({"settings.py": "OFFSET = 0"})
    local.run_quietly("""
        import functools, settings
        SCALE, TABLE, OTHER = 2, [1], 0

        class Model:
            def value(self):
                return SCALE * TABLE[0] + settings.OFFSET

        @functools.cache
        def load():
            print("load", file=open("loads", "a"))
            return Model().value()

        def loads_for(expected):
            pathlib.Path("loads").write_text("")
            assert [fetch(lambda: OTHER * 0 + load()) for _ in range(2)] + run(lambda _: load(), [0]) == [expected] * 3
            return len(open("loads").readlines())

        start(1)
        assert loads_for(2) == 1
        OTHER = 1
        fetch(id, Model())
        assert loads_for(2) == 0
        for change, expected in [("SCALE = 3", 3), ("TABLE[0] = 2", 6), ("settings.OFFSET = 1", 7)]:
            exec(change)
            assert loads_for(expected) == 1
        everywhere(lambda: globals().update(SCALE=10))
        assert loads_for(21) == 1

        @functools.lru_cache(None)
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        assert fetch(fib, 90) == fib(90) and fetch(lambda: fib.cache_info().currsize) == 91
    """)


@pytest.mark.slow
def test_a_global_in_a_string_is_current_or_explained(both):
    both.run_quietly("""
        import pandas, threading
        LIMIT, lock = 1, threading.Lock()
        start(1)
        assert fetch(lambda: LIMIT) == 1
        for LIMIT in (2, 3):
            assert fetch(lambda: eval("LIMIT if 1 else lock")) == LIMIT
        assert fetch(lambda: len(pandas.DataFrame({"x": range(9)}).query("x > @LIMIT"))) == 5
        LIMIT = 4
        for look_up in (lambda name: eval(name), lambda name: globals()[name]):
            assert "only in a string" in notes_of(fetch, look_up, "LIMIT")
        assert not hasattr(error_of(fetch, lambda: misspelt), "__notes__")
    """)


def test_a_kept_value_keeps_the_globals_of_its_methods(local):
    local.run_quietly("""
        SCALE = 3

        class Model:
            def eval(self):
                return SCALE

        start(1)
        kept, own = remote_keep(Model, ANY), per_worker(Model)
        assert fetch(lambda: (kept.get().eval(), own.get().eval())) == (3, 3)
    """)
