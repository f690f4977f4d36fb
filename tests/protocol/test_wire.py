import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.protocol import handshake
from workers.protocol.codec import Decoder, Encoder, merged, pack
from workers.protocol.frames import CALLS, HEADER, MAX_BODY, SERVICE, FrameReader, ProtocolError, frame
from workers.protocol.handshake import DriverSide, Refused, WorkerIdentity, WorkerSide
from workers.protocol.parcel import Parcel, Ref

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
cuts = st.lists(st.integers(1, 70_000) | st.integers(1, 9), min_size=1, max_size=8).filter(
    lambda sizes: sum(sizes) > 20
)
parts = st.binary(max_size=20) | st.builds(lambda seed, n: seed * n, st.binary(max_size=3), st.integers(0, 30_000))
parcels = st.lists(parts, min_size=1, max_size=3).map(lambda some: Parcel([memoryview(part) for part in some]))
fields = (
    st.none() | st.integers(-(2**63), 2**63) | st.text() | st.binary() | st.frozensets(st.integers(0, 99)) | parcels
)
batches = st.tuples(st.sampled_from([CALLS, SERVICE]), st.lists(st.lists(fields, max_size=4), min_size=1, max_size=3))


class Ledger:
    def sending(self, ref):
        return ref.key

    def received(self, key):
        return Ref(key, None)


def pieces(stream, sizes):
    at = 0
    for size in itertools.cycle(sizes):
        if at >= len(stream):
            return
        yield memoryview(stream[at : at + size])
        at += size


def comparable(value):
    if isinstance(value, Parcel):
        return {"parts": [bytes(part) for part in value.parts]}
    return [comparable(member) for member in value] if isinstance(value, list | tuple) else value


def one_by_one(batches):
    return [(lane, comparable(message)) for lane, batch in batches for message in batch]


@pytest.mark.slow
@seeded
@given(st.lists(batches, max_size=6), cuts, cuts)
def test_messages_survive_any_cuts_and_a_supervisor_between(sent, first_cuts, second_cuts):
    encoder, between, decoder = Encoder(Ledger()), FrameReader(), Decoder(Ledger())
    stream = b"".join(piece for lane, batch in sent for piece in encoder.encode(lane, batch))
    passed_on = b"".join(merged(whole) for piece in pieces(stream, first_cuts) if (whole := between.feed(piece)))
    received = [batch for piece in pieces(passed_on, second_cuts) for batch in decoder.feed(piece)]
    assert one_by_one(received) == one_by_one(sent)


def test_a_parcel_that_never_comes_takes_no_earlier_message_with_it():
    encoder = Encoder(Ledger())
    heads = [next(iter(encoder.encode(CALLS, [[field]]))) for field in (1, 2, 3, Parcel([memoryview(bytes(99_999))]))]
    passed_on = merged(FrameReader().feed(memoryview(b"".join(heads))))
    assert Decoder(Ledger()).feed(memoryview(passed_on)) == [(CALLS, ((1,), (2,), (3,)))]


@seeded
@given(st.lists(st.binary(max_size=30) | st.builds(frame, st.integers(0, 7), st.binary(max_size=30))))
def test_junk_gives_messages_or_a_protocol_error(junk):
    decoder = Decoder(Ledger())
    with contextlib.suppress(ProtocolError):
        for piece in junk:
            assert all(lane in (0, CALLS, SERVICE) for lane, _ in decoder.feed(memoryview(piece)))


def test_a_huge_frame_is_refused_from_its_header():
    with pytest.raises(ProtocolError):
        FrameReader().feed(memoryview(HEADER.pack(CALLS, MAX_BODY + 1)))


def introduced():
    worker, driver = WorkerSide("cookie", WorkerIdentity("node", "python", "7", 0, 1)), DriverSide()
    driver.read_preamble(worker.preamble())
    worker.read_preamble(driver.preamble())
    return worker, driver


def read_hello(driver, hello, certificate=b"certificate"):
    return driver.read_hello(hello, certificate, {handshake.cookie_name("cookie"): "cookie"}.get)


def test_proofs_hold_only_for_their_own_connection_and_certificate():
    worker, driver = introduced()
    hello = worker.hello(b"certificate")[4:]
    _, identity, verdict = read_hello(driver, hello)
    worker.read_verdict(verdict[4:], b"certificate")
    assert identity.host == "node"
    with pytest.raises(Refused, match="wrong cookie"):  # replayed
        read_hello(introduced()[1], hello)
    with pytest.raises(Refused, match="wrong cookie"):  # relayed by someone with a certificate of their own
        read_hello(driver, worker.hello(b"another")[4:])
    with pytest.raises(Refused, match="could not prove"):  # reflected
        worker.read_verdict(pack((handshake.unpack(hello)[1], *handshake.Versions.here())), b"certificate")


@seeded
@given(st.binary(max_size=200) | st.lists(st.none() | st.integers(0, 9) | st.text() | st.binary()).map(pack))
def test_junk_is_never_a_hello_or_a_verdict(junk):
    worker, driver = introduced()
    with pytest.raises((ProtocolError, Refused)):
        read_hello(driver, junk)
    with pytest.raises((ProtocolError, Refused)):
        worker.read_verdict(junk, b"certificate")


@seeded
@given(st.integers(0, 52), st.integers(1, 255))
def test_any_change_to_the_cookie_name_or_proof_is_refused(at, flip):
    worker, driver = introduced()
    hello = bytearray(worker.hello(b"certificate")[4:])
    hello[at] ^= flip
    with pytest.raises((ProtocolError, Refused)):
        read_hello(driver, bytes(hello))
