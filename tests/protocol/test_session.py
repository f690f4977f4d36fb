"""Two ends of a session in memory, whose links are cut anywhere. WORKERS_SESSION_FAULTS sets how often."""

import contextlib
import os
import random
from collections import Counter

import pytest

from workers.protocol.frames import ProtocolError
from workers.protocol.session import RECORD, Session, SessionState

FAULTS = int(os.environ.get("WORKERS_SESSION_FAULTS", "3000"))
WINDOW = 1 << 10
LARGEST = 70_000


class End:
    def __init__(self):
        self.session = Session(WINDOW)
        self.expected = bytearray()
        """What the other end has sent, and this one has not yet had."""
        self.link = None
        """The bytes on their way to this end, and those on their way from it."""

    def write(self, pieces):
        for piece in pieces if self.link else ():
            self.link[1].extend(piece)

    def send(self, other, data):
        other.expected += data
        self.write(self.session.send(data))

    def read(self, size):
        if not self.link:
            return
        buffer = self.link[0][:size]
        del self.link[0][:size]
        for piece in self.session.feed(memoryview(buffer)):
            assert piece == self.expected[: len(piece)]
            del self.expected[: len(piece)]
        buffer[:] = bytes(len(buffer))  # a link reads into the same memory again

    def reply(self):
        if self.session.owes_reply:
            self.write(self.session.replies())

    def notice_break(self):
        if self.link:
            self.link = None
            self.session.link_broke()

    def take(self, link):
        self.notice_break()
        self.link = link
        self.write([self.session.resume()])

    def place(self):
        session = self.session
        if session.state is not SessionState.OPEN:
            return session.state.name
        return "in a header" if session._torn_header else "in a body" if session._missing else "between records"


def new_link():
    there, back = bytearray(), bytearray()
    return (there, back), (back, there)


def stir(generator, ends):
    for _ in range(generator.choice([0, 1, 3, 10, 30])):
        one, other = generator.sample(ends, 2)
        action = generator.random()
        if action < 0.35 and not one.session.is_full:
            size = LARGEST if generator.random() < 0.005 else generator.choice([1, 5, RECORD.size, 40, 700])
            data = generator.randbytes(size)
            one.send(other, generator.choice([data, memoryview(data)]))
        elif action < 0.75:
            one.read(generator.choice([1, 7, RECORD.size, 30, 500, 2 * LARGEST]))
        elif action < 0.95:
            one.reply()
        else:
            one.session.withhold(generator.random() < 0.5)
        assert sum(map(len, one.session._kept)) < WINDOW + LARGEST


def settle(ends):
    for _ in range(3):
        for end in ends:
            end.session.withhold(False)
            end.read(1 << 30)
            end.reply()
    assert not any(end.expected or end.session.is_full for end in ends)


@pytest.mark.parametrize("seed", range(4))
def test_every_byte_comes_once_and_in_order_wherever_links_are_cut(seed):
    generator, ends, places = random.Random(seed), [End(), End()], Counter()
    ends[0].link, ends[1].link = new_link()
    for _ in range(FAULTS // 4):
        stir(generator, ends)
        first, second = generator.sample(ends, 2)
        places[first.place()] += 1
        first.notice_break()
        stir(generator, ends)  # the other end may not know yet, and still reads what was on its way
        if generator.random() < 0.5:
            second.notice_break()
        near, far = new_link()
        generator.shuffle(ends)
        ends[0].take(near)
        stir(generator, ends)
        if generator.random() < 0.9:  # or the handshake's last message is lost
            ends[1].take(far)
            if generator.random() < 0.1:
                settle(ends)
    for end, link in zip(ends, new_link(), strict=True):
        end.take(link)
    settle(ends)
    assert places.keys() == {"in a header", "in a body", "between records", "RESUMING", "BROKEN"}


def test_an_end_that_withholds_stops_the_other_and_can_still_send():
    slow, quick = End(), End()
    slow.link, quick.link = new_link()
    slow.session.withhold(True)
    for _ in range(100):
        for one, other in (slow, quick), (quick, slow):
            if not one.session.is_full:
                one.send(other, bytes(WINDOW // 2))
            other.read(1 << 30)
            other.reply()
    assert (quick.session.sent, slow.session.sent) == (WINDOW, 50 * WINDOW)
    settle([slow, quick])


def test_a_large_piece_is_not_copied():
    piece = memoryview(bytes(1 << 20))
    assert Session().send(piece)[-1] is piece


def test_an_end_is_heard_after_all_that_came_before_it():
    leaving, staying = Session(), Session()
    stream = b"".join([*leaving.send(b"last words"), leaving.close()])
    assert staying.feed(memoryview(stream)) == [b"last words"] and staying.state is SessionState.ENDED


@pytest.mark.parametrize("count", [2, 11])
def test_a_count_that_goes_back_or_beyond_what_was_sent_is_refused(count):
    session = Session()
    session.send(bytes(10))
    session.feed(memoryview(RECORD.pack(0, 3)))
    with pytest.raises(ProtocolError, match=f"claims {count} bytes"):
        session.feed(memoryview(RECORD.pack(0, count)))


def test_a_successor_gets_whole_pieces_from_the_last_one_acknowledged_wherever_its_forerunner_died():
    generator, pieces = random.Random(0), []
    worker, coordinator = Session(WINDOW), Session(WINDOW)
    for generation in range(1, FAULTS // 4):
        wire = bytearray()
        for _ in range(generator.randrange(5)):
            pieces.append(len(pieces).to_bytes(4) * generator.randint(1, 40))
            wire += b"".join(worker.send(pieces[-1]))
        heard = b"".join(coordinator.feed(memoryview(wire[: generator.randint(0, len(wire))])))
        worker.feed(memoryview(b"".join(coordinator.send(b"the count rides on this"))[: generator.randrange(40)]))
        coordinator, resent = Session(WINDOW, successor=generation), b""
        for is_last in [False] * generator.randrange(2) + [True]:  # its first link may break too
            worker.link_broke()
            coordinator.feed(memoryview(worker.resume() if (hello := coordinator.resume()) else b""))
            assert not coordinator.send(b"new") and not worker.feed(memoryview(hello))
            replies = b"".join(worker.replies())
            resent = b"".join(coordinator.feed(memoryview(replies if is_last else replies[:5])))
            if not is_last:
                coordinator.link_broke()
        tails = {b"".join(pieces[start:]) for start in range(max(0, len(pieces) - 200), len(pieces) + 1)}
        assert resent in tails and len(heard) + len(resent) >= len(wire) - 5 * RECORD.size
        assert b"".join(worker.feed(memoryview(b"".join(coordinator.replies())))).startswith(b"new")


def test_a_successor_of_an_earlier_generation_is_refused():
    worker = Session()
    for generation in (3, 2):
        worker.link_broke()
        worker.resume()
        with pytest.raises(ProtocolError, match="out of turn") if generation == 2 else contextlib.nullcontext():
            worker.feed(memoryview(Session(successor=generation).resume()))
