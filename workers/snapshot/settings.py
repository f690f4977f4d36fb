"""The settings that follow the driver: for each topic, how to read them and how to write one. Imports no library."""

import contextlib
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from workers import cpython
from workers.observe import reports
from workers.serialize.homes import Absent
from workers.serialize.pickling import ATOMS
from workers.snapshot import project
from workers.snapshot.import_hooks import is_importing

# Where log handlers write, so that a worker leaves to the driver what both would write to.

Destination = tuple[str, str]
"""The name of a handler's logger, and where the handler writes."""
CONSOLE = "console"

drivers_destinations: tuple[Destination, ...] = ()


def destination_of(handler: logging.Handler) -> str:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    if getattr(handler, "stream", handler) in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return CONSOLE
    # What a handler keeps in memory, the process that has it may want to read.
    keeps = (
        isinstance(handler, logging.StreamHandler)
        or hasattr(handler, "buffer")
        or project.is_users(type(handler).__module__)
    )
    return f"{os.getpid()} {id(handler)}" if keeps else type(handler).__qualname__


def log_destinations() -> tuple[Destination, ...]:
    """Where all of this process's log handlers write."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    found = {
        (logger.name, destination_of(handler))
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
    }
    return tuple(sorted(found))


def forward_loguru(loguru: Any, _: object, level: object) -> None:
    """Send a worker's loguru records to the script's sinks, in place of its own."""

    def send(message: Any) -> None:
        record = message.record
        fields = {name: record[name] for name in ("name", "module", "function", "line")}
        fields["extra"] = {
            str(key): one if type(one) in ATOMS - {bytes} else str(one) for key, one in record["extra"].items()
        }
        text = str(message).removesuffix("\n")
        reports.send(
            {
                "kind": "loguru",
                "level": [record["level"].name, record["level"].no],
                "fields": fields,
                "message": text,
                "text": f"{record['level'].name}: {text}\n",
            }
        )

    loguru.logger.remove()
    if isinstance(level, int):  # with no sink, the script's is infinite
        loguru.logger.add(send, level=level, format="{message}", colorize=False, backtrace=False, diagnose=False)


# The driver's warning filters on a worker. They name their categories, so that no library is imported for them.

Entry = tuple[str, Any, tuple[str, str], Any, int]
"""A filter as in `warnings.filters`, but with the module and name of its category."""

_installed: list[Entry] | None = None
_arranged: list[Any] = []
"""The filters as they were last arranged, with those of the worker's own code."""
_seen: tuple[int, object] = (0, None)
filters_version = 0
"""The version of the driver's filters. Whenever it changes, Python forgets which warnings it has shown."""


class _CategoryByName(type):
    """A category that stands for another of this name, which need not be loaded."""

    spares_imports = False

    def __subclasscheck__(cls, other: type) -> bool:
        return category_name(cls) in map(category_name, other.__mro__) and not (
            cls.spares_imports and is_importing(sys._getframe())
        )


def category_name(category: type) -> tuple[str, str]:
    return category.__module__, category.__qualname__


def read_filters(_: Any = None) -> dict[str, Any]:
    global _seen
    if warnings.filters is not _seen[1]:  # `catch_warnings` makes a new list, and with it a new start
        _seen = _seen[0] + 1, warnings.filters
    return {"": (_seen[0], [_portable(entry) for entry in warnings.filters])}


def write_filters(_: Any, key: str, value: tuple[int, list[Entry]]) -> None:
    """Install the driver's filters. Those of the worker's own code stay, behind any that the driver has added since."""
    global _installed, filters_version
    if _installed is None:
        _installed = (
            [] if sys.warnoptions else [entry for entry in read_filters()[""][1] if entry[2][0] == "builtins"][-5:]
        )
    entries, earlier = value[1], _installed
    fresh = next((at for at, entry in enumerate(entries) if entry in earlier), len(entries))
    own = [entry for entry in warnings.filters if _portable(entry) not in (*earlier, *entries)]
    _installed, filters_version = entries, value[0]
    _arrange([*map(_usable, entries[:fresh]), *own, *map(_usable, entries[fresh:])])


def restore_filter_order() -> None:
    """Move the filters that an import has put first behind the script's: in the driver, that import came earlier."""
    if _installed is not None and warnings.filters != _arranged:
        known = list(map(_portable, _arranged))
        _arrange([*(entry for entry in warnings.filters if _portable(entry) not in known), *_arranged])


def filter_action_for(text: str, category: type, module: str, line: int) -> str:
    for action, pattern, kind, modules, at in warnings.filters:
        in_module = modules is None or (modules == module if isinstance(modules, str) else modules.match(module))
        if (pattern is None or pattern.match(text)) and issubclass(category, kind) and in_module and at in (0, line):
            return action
    return "default"


def _arrange(entries: list[Any]) -> None:
    global _arranged
    warnings.resetwarnings()  # which also makes Python forget what it has shown
    warnings.filters.extend(entries)  # type: ignore[attr-defined]
    _arranged = entries


def _portable(entry: Any) -> Entry:
    return entry[0], entry[1], category_name(entry[2]), entry[3], entry[4]


def _usable(entry: Entry) -> Any:
    """An entry as a filter for `warnings.filters`.

    An "error" filter spares imports. The driver had imported its libraries before it turned warnings into errors, and
    the worker may not have.
    """
    (module, name), spares_imports = entry[2], entry[0] == "error"
    category = getattr(sys.modules["builtins"], name, None) if module == "builtins" and not spares_imports else None
    members = {"__module__": module, "__qualname__": name, "spares_imports": spares_imports}
    return *entry[:2], category or _CategoryByName(name, (Warning,), members), *entry[3:]


# The topics

Values = dict[Any, Any]
_LEAST_RECURSION_LIMIT = 200
"""The lowest recursion limit that a worker takes, since its own frames need some room."""
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_ERRORS_BY_DEFAULT = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_LOCALE_PARTS = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
_JAX_DEFAULTS = {
    **dict.fromkeys(("jax_enable_x64", "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"), False),
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
}
_PRINTING_BY_DEFAULT: Values = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
_PRINTING_BY_DEFAULT |= {"nanstr": "nan", "infstr": "inf", "sign": "-", "floatmode": "maxprec", "legacy": False}
_PINT_OPTIONS = ("autoconvert_offset_to_baseunit", "auto_reduce_dimensions", "force_ndarray_like", "default_system")
_NOT_PLOT_STYLE = ("backend", "backend_fallback", "interactive")


class Topic(NamedTuple):
    """One group of a module's settings, and how to read and write them. Each function takes the module first."""

    module: str
    read: Callable[[Any], Values]
    write: Callable[[Any, Any, Any], object]
    defaults: Callable[[Any], Values] = lambda module: {}
    """The default values. A setting follows once it first differs from its default. One with none always follows."""
    glance: Callable[[Any], object] | None = None
    """A quicker `read`, for comparing at every call. None if the watcher has its own way."""
    per_thread: bool = False
    changes_results: bool = False
    """Whether a change makes what calls have computed and kept in modules out of date."""


def _read_interpreter(_: Any) -> Values:
    return {"argv": list(sys.argv), "recursion": sys.getrecursionlimit()}


def _write_interpreter(_: Any, key: str, value: Any) -> None:
    if key == "argv":
        sys.argv[:] = value
    else:
        sys.setrecursionlimit(max(value, _LEAST_RECURSION_LIMIT))


def working_folder() -> str | None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return os.getcwd()
    return None


def _read_umask(os: Any) -> int:
    os.umask(mask := os.umask(0o077))  # there is no other way. Another thread's file is at worst too private
    return mask  # type: ignore[no-any-return]


def _read_levels(logging: Any) -> Values:
    loggers = logging.root.manager.loggerDict.copy()
    levels = {name: logger.level for name, logger in loggers.items() if getattr(logger, "level", 0)}
    return levels | {"": logging.root.level, None: logging.root.manager.disable}


def _write_level(logging: Any, name: str | None, level: Any) -> None:
    if name is None:
        logging.disable(level)
    else:
        logging.getLogger(name).setLevel(0 if level is Absent else level)


def _read_decimal(context: Any) -> Values:
    return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | {"traps": context.traps.copy()}


def _read_printing(numpy: Any) -> Values:
    return {name: value for name, value in numpy.get_printoptions().items() if name in _PRINTING_BY_DEFAULT}


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for name, value in options.items():
        flat |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _style(parameters: Any) -> Values:
    return {name: value for name, value in dict.items(parameters) if name not in _NOT_PLOT_STYLE}


def _write_torch(torch: Any, key: str, value: Any) -> None:
    (torch.set_default_dtype if key == "dtype" else torch.set_grad_enabled)(value)


def _read_jax(jax: Any) -> Values:
    return {name: getattr(jax.config, name) for name in _JAX_DEFAULTS}


def _read_pint(pint: Any) -> Values:
    """The options of the registry that quantities are unpickled into. It is built on first use, and has none before."""
    registry = pint.get_application_registry().get()
    if type(registry).__name__ == "LazyRegistry":
        return {}
    return {name: getattr(registry, name) for name in _PINT_OPTIONS} | {"format": registry.formatter.default_format}


def _write_pint(pint: Any, name: str, value: Any) -> None:
    registry = pint.get_application_registry().get()
    setattr(*((registry.formatter, "default_format") if name == "format" else (registry, name)), value)


def _one_value(module: str, read: Callable[[Any], Any], write: Callable[[Any, Any], object], default: object) -> Topic:
    return Topic(
        module, lambda one: {"": read(one)}, lambda one, _, value: write(one, value), lambda _: {"": default}, read
    )


def _attribute(module: str, name: str, default: object) -> Topic:
    return _one_value(module, operator.attrgetter(name), lambda one, value: setattr(one, name, value), default)


def _accessors(module: str, getter: str, setter: str, default: object) -> Topic:
    return _one_value(module, operator.methodcaller(getter), lambda one, value: getattr(one, setter)(value), default)


TOPICS = {
    "interpreter": Topic("sys", _read_interpreter, _write_interpreter, lambda _: {"recursion": 1000}),
    "folder": Topic(
        "os", lambda _: {"": working_folder()}, lambda os, _, folder: os.chdir(folder), changes_results=True
    ),
    "umask": _one_value("os", _read_umask, lambda os, mask: os.umask(mask), 0o022),
    "digits": _accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits", 4300),
    "calendar": _accessors("calendar", "firstweekday", "setfirstweekday", 0),
    "csv": _accessors("csv", "field_size_limit", "field_size_limit", 128 << 10),
    "Pillow's limit": _attribute("PIL.Image", "MAX_IMAGE_PIXELS", (1 << 30) // 12),
    "Pillow": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    "locale": Topic(
        "locale",
        lambda locale: {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_PARTS},
        lambda locale, name, value: locale.setlocale(getattr(locale, name), value),
        lambda _: dict.fromkeys(_LOCALE_PARTS, "C"),
        lambda locale: locale.setlocale(locale.LC_ALL),
    ),
    "warnings": Topic("warnings", read_filters, write_filters),
    "logging": Topic("logging", _read_levels, _write_level, lambda logging: {"": logging.WARNING, None: 0}),
    "decimal": Topic(
        "decimal",
        lambda decimal: _read_decimal(decimal.getcontext()),
        lambda decimal, name, value: setattr(decimal.getcontext(), name, value),
        lambda decimal: _read_decimal(decimal.Context(28, decimal.ROUND_HALF_EVEN, -999999, 999999, 1, 0)),
        lambda decimal: repr(decimal.getcontext()),
        per_thread=True,
        changes_results=True,
    ),
    "numpy": Topic(
        "numpy",
        lambda numpy: numpy.geterr(),
        lambda numpy, name, value: numpy.seterr(**{name: value}),
        lambda _: _ERRORS_BY_DEFAULT,
        lambda numpy: numpy.geterr(),
        per_thread=True,
    ),
    "numpy printing": Topic(
        "numpy",
        _read_printing,
        lambda numpy, name, value: numpy.set_printoptions(**numpy.get_printoptions() | {name: value}),
        lambda _: _PRINTING_BY_DEFAULT,
        lambda numpy: numpy.get_printoptions(),
        per_thread=True,
    ),
    "pandas": Topic(
        "pandas",
        lambda pandas: _flattened(pandas.options.d),
        lambda pandas, name, value: pandas.set_option(name, value),
        lambda pandas: {name: one.defval for name, one in pandas._config.config._registered_options.items()},
    ),
    "scikit-learn": Topic(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        lambda sklearn: sklearn._config._global_config,
        lambda sklearn: sklearn.get_config(),
        per_thread=True,
    ),
    "matplotlib": Topic(
        "matplotlib",
        lambda matplotlib: _style(matplotlib.rcParams),
        lambda matplotlib, name, value: matplotlib.rcParams.update({name: value}),
        lambda matplotlib: _style(matplotlib.rcParamsOrig),
    ),
    "torch": Topic(
        "torch",
        lambda torch: {"dtype": torch.get_default_dtype(), "grad": torch.is_grad_enabled()},
        _write_torch,
        lambda torch: {"dtype": torch.float32, "grad": True},
        lambda torch: (torch.get_default_dtype(), torch.is_grad_enabled()),
        per_thread=True,
    ),
    "JAX": Topic(
        "jax",
        _read_jax,
        lambda jax, name, value: jax.config.update(name, value),
        lambda _: _JAX_DEFAULTS,
        _read_jax,
        changes_results=True,
    ),
    "mpmath": Topic(
        "mpmath",
        lambda mpmath: {name: getattr(mpmath, name).prec for name in ("mp", "iv")},
        lambda mpmath, name, bits: setattr(getattr(mpmath, name), "prec", bits),
        lambda _: {"mp": 53, "iv": 53},
        lambda mpmath: (mpmath.mp.prec, mpmath.iv.prec),
        changes_results=True,
    ),
    "xarray": Topic(
        "xarray",
        lambda xarray: dict(xarray.get_options()),
        lambda xarray, name, value: xarray.core.options.OPTIONS.update({name: value}),
        glance=lambda xarray: dict(xarray.core.options.OPTIONS),
    ),
    "polars": Topic(
        "polars",
        lambda polars: {"": polars.Config.save(if_set=True)},
        lambda polars, _, saved: polars.Config.restore_defaults().load(saved),
        glance=lambda polars: polars.Config.save(if_set=True),
    ),
    "pint": Topic("pint", _read_pint, _write_pint, glance=_read_pint),
    "loguru": Topic(
        "loguru",
        lambda loguru: {"": loguru.logger._core.min_level},
        forward_loguru,
        glance=lambda loguru: loguru.logger._core.min_level,
    ),
}


def live_tables() -> list[dict[Any, Any]]:
    """The dicts in which settings are kept. Comparing these with copies is many times quicker than reading them."""
    tables = [cpython.environment_table(), cpython.log_level_table()]
    with contextlib.suppress(KeyError, AttributeError):
        groups = [sys.modules["pandas"].options.d]
        for group in groups:
            groups += [inner for inner in group.values() if isinstance(inner, dict)]
        tables += groups
    with contextlib.suppress(KeyError, AttributeError):
        tables.append(sys.modules["matplotlib"].rcParams)
    return tables
