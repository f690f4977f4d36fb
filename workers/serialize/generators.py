"""The random generators of Python, NumPy and PyTorch behind the same few verbs. No library is imported for this."""

import copy
import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers import cpython
from workers.serialize.homes import cached_by_type

_TWISTER_WORDS = 624
GLOBAL_ONES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


class GeneratorKind(NamedTuple):
    state: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    """The function that seeds a generator in place, with 128 bits."""
    parts: Callable[[Any], tuple[Any, ...]] = lambda _: ()
    """Generators inside it, which are pickled along with it and are not counted again."""


def _sequence_of(core: Any) -> Any:
    return getattr(core, "_seed_seq", None)  # public as `seed_seq` only from NumPy 1.25


def _core_state(core: Any) -> Any:
    """A bit generator's state, with that of the seed sequence that `spawn` draws on."""
    return core.state, getattr(_sequence_of(core), "state", None)


def _restore_core(core: Any, state: Any) -> None:
    if state[1] is not None:
        core.__init__(sys.modules["numpy.random"].SeedSequence(**state[1]))
    core.state = state[0]


def _legacy_state(generator: Any) -> Any:
    """The state of a `RandomState`.

    A twister's has no array in it, as the seeded global one goes with every call, also to a worker without NumPy.
    """
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].astype("<u4").tobytes()
    return state


def _restore_legacy(generator: Any, state: Any) -> None:
    if type(key := state["state"].get("key")) is bytes:
        state = state | {"state": state["state"] | {"key": sys.modules["numpy"].frombuffer(key, "<u4")}}
    generator.set_state(state)


def _seed_legacy(generator: Any, seed: int) -> None:
    if type(generator._bit_generator).__name__ == "MT19937":  # many times quicker
        generator.seed([seed >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)] + [1])
    else:
        generator._bit_generator.__init__(seed)
        generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})


_KINDS = {
    ("random", "Random"): GeneratorKind(
        lambda g: g.getstate(), lambda g, state: g.setstate(state), lambda g, n: g.seed(n)
    ),
    ("numpy", "BitGenerator"): GeneratorKind(
        _core_state, _restore_core, lambda g, n: g.__init__(n), lambda g: (_sequence_of(g),)
    ),
    ("numpy", "Generator"): GeneratorKind(
        lambda g: _core_state(g.bit_generator),
        lambda g, state: _restore_core(g.bit_generator, state),
        lambda g, n: g.bit_generator.__init__(n),
        lambda g: (g.bit_generator, _sequence_of(g.bit_generator)),
    ),
    ("numpy", "RandomState"): GeneratorKind(
        _legacy_state,
        _restore_legacy,
        _seed_legacy,
        lambda g: (g._bit_generator, _sequence_of(g._bit_generator)),
    ),
    # Only its count of children changes, since `SeedSequence(root.entropy, spawn_key=(i,))` needs the root as it is.
    ("numpy", "SeedSequence"): GeneratorKind(
        lambda g: copy.copy(g.state),
        lambda g, state: g.__init__(**state),
        lambda g, n: g.__init__(**g.state | {"n_children_spawned": n >> 97}),
    ),
    ("torch", "Generator"): GeneratorKind(
        lambda g: (g.initial_seed(), bytes(g.get_state().tolist())),
        lambda g, state: g.set_state(sys.modules["torch"].ByteTensor(list(state[1]))),
        lambda g, n: g.manual_seed(n >> 89),
    ),
}


@cached_by_type
def kind_of(cls: type) -> GeneratorKind | None:
    names = [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]
    if ("random", "SystemRandom") in names:
        return None
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def global_ones() -> dict[str, Any]:
    """The global generators of the libraries that are loaded, by module."""
    found = {module: getattr(sys.modules.get(module), name, None) for module, name in GLOBAL_ONES}
    return {module: generator for module, generator in found.items() if generator is not None}


def seeded_global_ones() -> list[tuple[str, Any]]:
    """The global generators that have been seeded. Any other needs no streams: each worker's own will do."""
    found = [("random", sys.modules["random"]._inst)] if cpython.is_random_seeded() else []
    if (numpy := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)) and not _sequence_of(
        numpy._bit_generator
    ):
        found.append(("numpy.random.mtrand", numpy))
    if (torch := getattr(sys.modules.get("torch"), "default_generator", None)) and torch.initial_seed() < 1 << 40:
        found.append(("torch", torch))  # the seed that it chooses by itself has 64 bits
    return found


def outermost(met: Sequence[Any]) -> list[Any]:
    """The generators in `met`, without those that are inside others."""
    inner = {id(part) for generator in met for part in _kind(generator).parts(generator)}
    return list({id(generator): generator for generator in met if id(generator) not in inner}.values())


def global_home(value: object) -> tuple[str, str] | None:
    """The module and name of `value`, if it is the generator behind that module's functions."""
    if kind_of(type(value)) is None:
        return None
    return next((home for home in GLOBAL_ONES if getattr(sys.modules.get(home[0]), home[1], None) is value), None)


def behind(value: Any) -> Any:
    """The generator that `value` is or draws from, as `rng.normal` and a frozen SciPy distribution do; else None."""
    kind = type(value)
    if kind.__name__ in ("method", "builtin_function_or_method"):
        return behind(value.__self__)
    if str(kind.__module__).startswith("scipy.stats"):
        value = getattr(value, "random_state", None)
    is_stream = kind_of(type(value)) is not None and type(value).__name__ != "SeedSequence"
    return value if is_stream and not global_home(value) else None


def state_of(generator: Any) -> Any:
    return _kind(generator).state(generator)


def restore(generator: Any, state: Any) -> None:
    _kind(generator).restore(generator, state)


def seed(generator: Any, number: int) -> None:
    _kind(generator).seed(generator, number)


def fingerprint(state: Any) -> str:
    """A text that is equal for equal states, in every process."""
    if isinstance(state, str):
        return state
    if isinstance(state, dict):
        return fingerprint(tuple(state.values()))
    if isinstance(state, tuple):
        return f"{hash(state):x}" if len(state) > _TWISTER_WORDS else ",".join(map(fingerprint, state))
    if isinstance(state, bytes) or hasattr(state, "tobytes"):
        return f"{zlib.crc32(state):x}"
    return repr(state)


def was_just_seeded(generator: Any) -> bool:
    """Whether it is a Mersenne Twister that nothing has drawn from, or asked this of, since it was seeded.

    Seeding leaves a table of words that the first draw replaces. This does that step early, which changes no number
    to come, and so lets a second `seed(0)` be told from none.
    """
    state = state_of(generator)
    if _kind(generator) is _KINDS["random", "Random"] and state[1][0] == 1 << 31 and state[1][-1] == _TWISTER_WORDS:
        generator.getrandbits(32)
        generator.setstate((state[0], (*generator.getstate()[1][:-1], 0), state[2]))
        return True
    if _kind(generator) is _KINDS["numpy", "RandomState"] and state["state"].get("pos") == _TWISTER_WORDS:
        first, second = struct.unpack_from("<2I", state["state"]["key"])
        if first == 1 << 31 or second == (1812433253 * (first ^ first >> 30) + 1) & 0xFFFFFFFF:
            generator.bytes(4)
            restore(generator, state | {"state": state_of(generator)["state"] | {"pos": 0}})
            return True
    return False


def _kind(generator: Any) -> GeneratorKind:
    kind = kind_of(type(generator))
    assert kind is not None
    return kind
