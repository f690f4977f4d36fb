"""The library and its few dependencies as files, for a Python that has none of them."""

import importlib.util
import os
import re

from workers.shipping.cache import Files
from workers.shipping.project import read_files, walk

_FOR_DRIVERS = re.compile(
    r"""workers/(
        cli/ | coordinator/ | jobs/ | named/ | observe/usage/ | testing
        | api/(attaching|cluster|executor|group|hydra|joblib|live_table|named_map|saved)
        | api/(job|journal_job|named_job|keeping|live_job|map_job|stages|statuses|stored_work|tables)
        | execution/map_engine
        | api/(eager_map|exiting|feed|launching|map_news|mapping|maps|recall|watching) | execution/sizing
        | store/(?!__init__|evidence|files|monitoring|reading|tracing)
        | node/debugger | serialize/salvage
        | client/(?!__init__|base|ledger|session\.)
        | net/(doors|own_network)
        | shipping/(bundle|include|snapshot) | state/(lasting|moment|reach|tables|watcher)
    )""",
    re.VERBOSE,
)


def library(*, whole: bool) -> dict[str, Files]:
    """The source files of each package, by package. Paths begin with the package's name.

    Unless `whole`, it is only what a worker needs to join and run calls: the driver serves the rest on demand.
    """
    packages = {name: _sources(name) for name in ("workers", "cloudpickle", "msgpack")}
    if whole:
        packages |= {name: _sources(name) for name in ("managers", "ifaddr")}
    else:
        packages["workers"] = {
            path: origin for path, origin in packages["workers"].items() if not _FOR_DRIVERS.match(path)
        }
    return {name: read_files(origins) for name, origins in packages.items()}


def _sources(package: str) -> dict[str, str]:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return {path: origin for path, origin in walk(os.path.dirname(spec.origin), package) if path.endswith(".py")}
