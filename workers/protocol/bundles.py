"""Several payloads as one, made and taken apart without opening any of them."""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

from workers.protocol.calls import CallSpec, Target
from workers.protocol.codec import pack, unpack
from workers.protocol.needs import need_from
from workers.protocol.parcel import Parcel, Payload, Ref, function_named

# Several payloads as one, which can be taken apart again without opening any of them.


def bundle(head: object, payloads: Iterable[Payload] = ()) -> Parcel:
    """One parcel of a head and several payloads. `head` is anything that msgpack can hold."""
    if type(payloads) is list and {bytes}.issuperset(map(type, payloads)):
        return Parcel([memoryview(pack((head, payloads)))], [])
    shapes: list[bytes | tuple[int, int]] = []
    parts: list[memoryview] = []
    refs: list[Ref] = []
    for payload in payloads:
        if isinstance(payload, bytes):
            shapes.append(payload)
        else:
            shapes.append((len(payload.parts), len(payload.refs)))
            parts += payload.parts
            refs += payload.refs
    return Parcel([memoryview(pack((head, shapes))), *parts], refs)


def unbundle(parcel: Payload) -> tuple[Any, list[Payload]]:
    assert isinstance(parcel, Parcel)
    head, shapes = unpack(parcel.parts[0])
    if {bytes}.issuperset(map(type, shapes)):
        return head, list(shapes)
    payloads: list[Payload] = []
    part, ref = 1, 0
    for shape in shapes:
        if isinstance(shape, bytes):
            payloads.append(shape)
        else:
            payloads.append(Parcel(parcel.parts[part : (part := part + shape[0])], parcel.refs[ref : ref + shape[1]]))
            ref += shape[1]
    return head, payloads


def holding(refs: Sequence[Ref]) -> Parcel:
    """A payload that has nothing but these refs."""
    return Parcel([], refs)


def refs_of(payload: Payload) -> Sequence[Ref]:
    return () if isinstance(payload, bytes) else payload.refs


def plain_target(target: Target) -> object:
    return sorted(target) if isinstance(target, frozenset) else target


def target_from(plain: Any) -> Target:
    return frozenset(plain) if isinstance(plain, tuple) else plain


def bundle_call(head: object, spec: CallSpec) -> Parcel:
    fields = spec.flags, plain_target(spec.target), spec.timeout, spec.state, spec.needs
    return bundle((head, fields), [spec.function, spec.arguments])


def unbundle_call(parcel: Parcel) -> tuple[Any, CallSpec]:
    (head, (flags, target, timeout, state, *needs)), (function, arguments) = unbundle(parcel)
    return head, CallSpec(
        function, arguments, flags, target_from(target), timeout, state, needs=need_from(needs[0] if needs else None)
    )


# Payloads made of others, none of which is opened or copied: the coordinator can do this too.
# Their pickles are written by hand, as `pickle` would have to import the functions that they name.

_LOADERS = "workers.client.packing"


def with_gaps_filled(arguments: Payload, values: Sequence[Payload], origin: Ref | None = None) -> Parcel:
    """A parcel that opens as the arguments, with these values in the gaps that futures have left."""
    parcels = [Parcel([memoryview(one)]) if isinstance(one, bytes) else one for one in (arguments, *values)]
    whole = _call_of("_load", parcels)
    whole.refs = [*whole.refs, *([origin] if origin else [])]
    return whole


def as_list(values: Sequence[Payload]) -> Parcel:
    """A parcel that opens as a list of the payloads' values."""
    return _call_of("_load_list", [bundle(None, values)])


def _call_of(loader: str, parcels: Sequence[Parcel]) -> Parcel:
    """A parcel that opens by calling `loader`, with a list of each parcel's parts and the number of its refs."""
    steps = [pickle.PROTO, b"\x05", function_named(_LOADERS, loader).removesuffix(pickle.STOP), pickle.MARK]
    for one in parcels:
        steps += pickle.MARK, pickle.NEXT_BUFFER * len(one.parts), pickle.LIST
        steps += pickle.BININT, len(one.refs).to_bytes(4, "little"), pickle.TUPLE2
    steps += pickle.LIST, pickle.TUPLE1, pickle.REDUCE, pickle.STOP
    parts = [part for one in parcels for part in one.parts]
    return Parcel([memoryview(b"".join(steps)), *parts], [ref for one in parcels for ref in one.refs])
