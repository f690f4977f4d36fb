"""Packing a call and unpacking its outcome, with errors that say which part was at fault."""

import concurrent.futures
import contextlib
import contextvars
import functools
import marshal
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from workers.client import buffer_cache
from workers.client.base import NO_STATE, Client, Snapshot
from workers.client.state import PerClient
from workers.errors import CallTimeout, PayloadError
from workers.protocol import messages
from workers.protocol.bundles import unbundle, with_gaps_filled
from workers.protocol.parcel import Parcel, Payload, private_copy
from workers.serialize import functions, pickling
from workers.serialize.by_value import stays_home
from workers.serialize.failures import loads_error, payload_error
from workers.serialize.overlaps import Overlaps
from workers.serialize.streams import FUNCTION, ONE_CALL, Streams
from workers.threads import Once

# Futures among a call's arguments. The arguments are pickled with gaps, which the futures' values fill later.

Inputs = list[Any]
"""The futures that a call waits for, in the order of their gaps."""
_values: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("inputs")


class _Gap(NamedTuple):
    number: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _value_of, (self.number,)


def with_gaps(arguments: Any, inputs: Inputs) -> Any:
    """The arguments with a gap for each future, which is added to `inputs`. A container with none is left as it is.

    It looks inside plain lists, tuples and dicts (not subclasses, which it would not know how to rebuild).
    """
    seen: dict[int, Any] = {}

    def replace(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if is_future(value):
            seen[id(value)] = _Gap(len(inputs))
            inputs.append(value)
        elif (kind := type(value)) in (list, tuple, dict):
            seen[id(value)] = value  # it may hold itself
            old = list(value.values() if kind is dict else value)
            members = list(map(replace, old))
            if any(map(operator.is_not, members, old)):
                seen[id(value)] = kind(zip(value, members, strict=True) if kind is dict else members)
        return seen.get(id(value), value)

    return replace(arguments)


def is_future(value: object) -> bool:
    return isinstance(value, Once) and isinstance(value, concurrent.futures.Future)


def holds_futures(iterable: Any) -> bool:
    """Whether a map's iterable is a future, or a list or tuple with some among its members."""
    kinds = set(map(type, iterable)) if type(iterable) in (list, tuple) else {type(iterable)}
    return any(issubclass(kind, Once) for kind in kinds)


def with_values(iterable: Any) -> Any:
    """The iterable with values in place of its futures. Waits for them, and raises what they raise."""
    if not holds_futures(iterable):
        return iterable
    return iterable.result() if is_future(iterable) else [one.result() if is_future(one) else one for one in iterable]


def _load(payloads: list[tuple[list[Any], int]]) -> Any:
    ((data, *buffers), used), values = payloads[0], []
    for parts, count in payloads[1:]:
        values.append(pickling.loads(Parcel(parts, [pickling.ref_at(used + at) for at in range(count)])))
        used += count
    token = _values.set(values)
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _values.reset(token)


def _load_list(payloads: list[tuple[list[Any], int]]) -> list[Any]:
    ((parts, count),) = payloads
    return list(map(pickling.loads, unbundle(Parcel(parts, list(map(pickling.ref_at, range(count)))))[1]))


def _value_of(number: int) -> Any:
    return _values.get()[number]


# Packing and unpacking

T = TypeVar("T")
PackedCall = tuple[Payload, Payload, int, Snapshot, str]
"""The function, the arguments, the flags, the driver's state, and the name of the user's function."""
_assigned_by_workers = PerClient(dict[str, Any])


def pack_call(
    client: Client,
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    snapshot: bool = True,
    streams: Streams | None = None,
    inputs: Inputs | None = None,
) -> PackedCall:
    """Pickle a call. Given `inputs`, futures may be among the arguments, and those to wait for are added to it."""
    scalars = not kwargs and pickling.SCALARS.issuperset(map(type, args))
    if scalars and (known := functions.known(f, if_self_contained=True)) and not client.always_needs_state:
        return known.payload, marshal.dumps(args), messages.STABLE | messages.SCALARS, NO_STATE, known.name
    if _assigned_by_workers(client) and stays_home.get() is None:
        return for_workers_of(
            client, lambda: pack_call(client, f, args, kwargs, snapshot=snapshot, streams=streams, inputs=inputs)
        )
    streams = streams or Streams(f)
    streams.items = FUNCTION
    client.look(streams)  # first, as it may find that a known function has lost its name
    name = shown_name(f if streams.f is None else streams.f)
    function: Payload
    if (known := functions.known(f)) is not None:
        function, flags = _for_sending(client, known.payload, streams, function=f), messages.STABLE
        streams.note_as(known.noted)
    else:
        if not callable(f):
            raise TypeError(f"The first argument must be the function to call, not {f!r}.")
        try:
            function, stable = functions.dumps_function(f, streams, may_be_large=buffer_cache.is_used_by(client))
        except Exception as error:
            raise payload_error(f"The function {name_of(f)}, or something that it uses,", "pickled", error) from error
        function, flags = _for_sending(client, function, streams, function=f), messages.STABLE if stable else 0
    streams.items = ONE_CALL
    if scalars and not streams.residents():
        return function, marshal.dumps(args), flags | messages.SCALARS, client.state(streams), name
    arguments = _for_sending(
        client, _pack_arguments(client, f, (args, kwargs), streams, inputs), streams, snapshot=snapshot
    )
    if streams.f is f and (overlaps := Overlaps.of_call(f, args, kwargs, streams)) is not None:
        streams.items = FUNCTION
        function, flags = pack_code(client, overlaps.bringing(f), streams), 0
    return function, arguments, flags, client.state(streams), name


def _pack_arguments(
    client: Client, f: object, arguments: tuple[Any, Any], streams: Streams, inputs: Inputs | None
) -> Payload:
    try:
        payload = pickling.dumps(arguments, snapshot=False, streams=streams, kind=functions.pickler_for(streams))
        if inputs is None or not streams.holds_jobs or (gapped := with_gaps(arguments, inputs)) is arguments:
            return payload
    except Exception as error:
        # A future refuses to be pickled. Looking for one only now costs other calls nothing.
        if inputs is None or isinstance(error, RecursionError) or (gapped := with_gaps(arguments, inputs)) is arguments:
            raise payload_error(f"{_culprit(*arguments)} of {name_of(f)}", "pickled", error) from error
    payload = _pack_arguments(client, f, gapped, streams, None)
    # One that has its value is taken as that is now, as any other argument is.
    if not all(Once.done(future) and future.outcome()[1] is None for future in inputs):
        return payload
    values = [pack_result(client, future, streams=streams) for future in inputs]
    inputs.clear()
    return with_gaps_filled(payload, values)


def pack_result(
    client: Client, future: Any, as_it_came: Payload | None = None, streams: Streams | None = None
) -> Payload:
    """A future's value, for a call. While it is unchanged, all calls share one copy, which goes to each host once."""
    as_it_came = None if pickling.files_in(future.outcome()[0]) else as_it_came  # a File in it now has to be sent
    payload = as_it_came or pack_value(client, "The value of a future", future.outcome()[0], streams, snapshot=False)
    return buffer_cache.thinned(client, payload, function=future)


def _for_sending(
    client: Client, payload: Payload, streams: Streams, *, function: object = None, snapshot: bool = True
) -> Payload:
    if isinstance(payload, bytes):
        return payload
    if streams.f is None:  # it is kept for replays, on disk, or only pickled to see that it can be
        return private_copy(payload) if snapshot else payload
    return buffer_cache.thinned(client, payload, function=function, snapshot=snapshot)


def pack_wrapped(
    client: Client,
    wrapper: Callable[..., Any],
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *extra: Any,
    streams: Streams,
    inputs: Inputs | None = None,
) -> PackedCall:
    """Like `pack_call` for `wrapper(f, args, kwargs, *extra)`, with errors that speak of `f`."""
    if callable(f):
        client.look(streams)
        # They are in one pickle here, so only the modules' values are needed.
        if (overlaps := streams.f and Overlaps.of_call(f, args, kwargs, streams)) is not None:
            overlaps.ties.clear()
        with contextlib.suppress(PayloadError):
            return pack_call(
                client,
                wrapper,
                (overlaps.bringing(f) if overlaps else f, args, kwargs, *extra),
                {},
                streams=streams,
                inputs=inputs,
            )
    pack_call(client, f, args, kwargs, snapshot=False, streams=Streams(None), inputs=inputs)
    return pack_call(client, wrapper, (f, args, kwargs, *extra), {}, streams=streams, inputs=inputs)


def pack_code(client: Client, code: Any, streams: Streams) -> Payload:
    """Pickle a map's function, alone or with the map's other code."""
    client.look(streams)
    if (known := functions.known(code)) is None:
        try:
            payload, _ = for_workers_of(
                client, lambda: functions.dumps_function(code, streams, may_be_large=buffer_cache.is_used_by(client))
            )
        except Exception as error:
            raise payload_error(
                f"The function {name_of(streams.f)}, or something it uses,", "pickled", error
            ) from error
        if (known := functions.known(code)) is None:
            return buffer_cache.thinned(client, payload, function=streams.f)
    streams.note_as(known.noted)
    streams.may_draw = not known.self_contained
    return buffer_cache.thinned(client, known.payload, function=streams.f)


def leave_out(client: Client, assigned: dict[str, Any]) -> None:
    """Stop sending these globals, which `everywhere` has assigned in the driver itself. Workers build their own."""
    _assigned_by_workers(client).update(assigned)


def for_workers_of(client: Client, pack: Callable[[], T]) -> T:
    """Call `pack`, leaving out of its pickles the globals that this client's workers assign for themselves."""
    if not _assigned_by_workers(client):
        return pack()
    context = contextvars.copy_context()
    context.run(stays_home.set, _assigned_by_workers(client))
    return context.run(pack)


def pack_value(
    client: Client, what: str, value: object, streams: Streams | None = None, *, snapshot: bool = True
) -> Payload:
    try:
        return for_workers_of(client, lambda: pickling.dumps(value, snapshot=snapshot, streams=streams))
    except Exception as error:
        raise payload_error(what, "pickled", error) from error


def unpack_value(what: str, payload: Payload) -> Any:
    try:
        return pickling.loads(payload)
    except (Exception, SystemExit) as error:
        raise payload_error(what, "loaded here", error) from error


def unpack_outcome(outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> Any:
    """Returns the call's value, or raises its error."""
    if outcome <= messages.VALUE:
        return unpack_value(f"The result from worker {worker}", payload)
    if outcome == messages.BY_RANK:
        return _unpack_ranks(payload, timeout)
    raise error_of(outcome, payload, worker, timeout)


def _unpack_ranks(ending: Payload, timeout: float | None) -> list[Any]:
    failure, payloads = unbundle(ending)
    if failure is None:
        return [unpack_value(f"The result of rank {rank}", result) for rank, result in enumerate(payloads)]
    rank, worker, outcome = failure
    error = error_of(outcome, payloads[0], worker, timeout)
    if not hasattr(error, "rank"):  # the error's own attribute of that name stays
        vars(error)["rank"] = rank
    vars(error).setdefault("__notes__", []).append(f"This was rank {rank} of the gang, on worker {worker}.")
    raise error


def error_of(outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> Exception:
    error: Exception = pickling.loads(payload) if outcome == messages.FAILED else loads_error(payload)
    if outcome != messages.TIMED_OUT:
        return error
    timed_out = CallTimeout(f"The call ran past its timeout of {timeout:g} s on worker {worker}, and was stopped.")
    timed_out.__cause__ = error.__cause__  # shows where it was
    return timed_out


def name_of(f: object) -> str:
    return getattr(f, "__qualname__", None) or type(f).__qualname__


def shown_name(f: object) -> str:
    """The function's name as `top` and reports show it."""
    while type(f) is functools.partial:
        f = f.func
    return str(name_of(f))


def _culprit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for name, value in (*enumerate(args, start=1), *kwargs.items()):
        try:
            pickling.dumps(value, snapshot=False)
        except Exception:
            return f"The argument {name!r} ({type(value).__qualname__})"
    return "An argument"
