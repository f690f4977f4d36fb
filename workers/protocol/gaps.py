"""Payloads made of others, none of which is opened or copied: the coordinator can do this too.

Their pickles are written by hand, as `pickle` would have to import the functions that they name.
"""

import pickle
from collections.abc import Sequence

from workers.protocol.bundles import bundle
from workers.protocol.parcel import Parcel, Payload, Ref, function_named

_LOADERS = "workers.api.inputs"


def filled(arguments: Payload, values: Sequence[Payload], origin: Ref | None = None) -> Parcel:
    """Opens as the arguments, with these values in the gaps that futures have left."""
    parcels = [Parcel([memoryview(one)]) if isinstance(one, bytes) else one for one in (arguments, *values)]
    whole = _call_of("_load", parcels)
    whole.refs = [*whole.refs, *([origin] if origin else [])]
    return whole


def as_list(values: Sequence[Payload]) -> Parcel:
    """Opens as a list of their values."""
    return _call_of("_load_list", [bundle(None, values)])


def _call_of(loader: str, parcels: Sequence[Parcel]) -> Parcel:
    """The loader gets a list that has, for each parcel, its parts and the number of its refs."""
    steps = [pickle.PROTO, b"\x05", function_named(_LOADERS, loader).removesuffix(pickle.STOP), pickle.MARK]
    for one in parcels:
        steps += pickle.MARK, pickle.NEXT_BUFFER * len(one.parts), pickle.LIST
        steps += pickle.BININT, len(one.refs).to_bytes(4, "little"), pickle.TUPLE2
    steps += pickle.LIST, pickle.TUPLE1, pickle.REDUCE, pickle.STOP
    parts = [part for one in parcels for part in one.parts]
    return Parcel([memoryview(b"".join(steps)), *parts], [ref for one in parcels for ref in one.refs])
