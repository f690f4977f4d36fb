"""The reader of record files, against files that were cut short or damaged."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers import WorkersError
from workers.store.records import Damaged, Reader, encode, file_of, first_line

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
inner_file = file_of([("a stranger", b"inside a body")])
bodies = st.lists(st.binary(max_size=40) | st.just(inner_file), max_size=6)


def build(contents):
    """The file, and the bytes that each record spans."""
    data, spans = first_line(), []
    for label, body in enumerate([b"", *contents]):
        record = encode(b"tag!", label, body) + body
        spans.append(range(len(data), len(data) + len(record)))
        data += record
    return data, spans


def read(data):
    reader = Reader(io.BytesIO(data), "sample")
    found, damaged = {}, False
    for record in reader:
        try:
            found[record.label] = reader.body(record)
        except Damaged:
            damaged = True
    return found, damaged or bool(reader.damage)


@seeded
@given(bodies, st.data())
def test_a_file_cut_anywhere_gives_its_whole_records_and_no_complaint(contents, choices):
    data, spans = build(contents)
    size = choices.draw(st.integers(0, len(data)))
    whole = {label: body for label, body in enumerate([b"", *contents]) if spans[label].stop <= size}
    assert read(data[:size]) == (whole, False)


@seeded
@given(bodies, st.data())
def test_changed_bytes_are_reported_and_cost_only_the_records_that_they_touch(contents, choices):
    data, spans = build(contents)
    flips = choices.draw(
        st.dictionaries(st.integers(spans[0].stop - 1, len(data) - 1), st.integers(1, 255), min_size=1)
    )
    broken = bytes(byte ^ flips.get(at, 0) for at, byte in enumerate(data))
    untouched = {n: body for n, body in enumerate([b"", *contents]) if not any(at in spans[n] for at in flips)}
    assert read(broken) == (untouched, True)


@seeded
@given(bodies, st.binary(min_size=1, max_size=100), st.data())
def test_junk_between_records_costs_none_of_them(contents, junk, choices):
    data, spans = build(contents)
    at = choices.draw(st.sampled_from([0, *(span.start for span in spans)]))
    assert read(data[:at] + junk + data[at:])[0] == dict(enumerate([b"", *contents]))


@seeded
@given(st.binary(max_size=200))
def test_any_bytes_can_be_read(junk):
    assert read(junk)[0] == read(first_line() + junk)[0] == {}


def test_zeros_at_the_end_are_a_torn_tail_but_a_hole_is_damage():
    data, spans = build([b"one", b"two"])
    everything, hole = {0: b"", 1: b"one", 2: b"two"}, bytes(200_000)
    assert read(data + hole) == (everything, False)
    assert read(data[: spans[2].start] + hole + data[spans[2].start :]) == (everything, True)


def test_a_later_version_is_refused():
    with pytest.raises(WorkersError, match=r"version 2 .* Upgrade"):
        read(first_line(2) + b"anything")
