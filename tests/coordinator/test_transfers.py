"""In memory: who takes a shared value from whom, which hosts are not tried again, and calls that wait for a holder."""

from hypothesis import given
from hypothesis import strategies as st

from tests.coordinator.world import Probe, World
from workers.coordinator.core.locality import Located, Making
from workers.coordinator.transfers import Chain, ChainMember, HostInGroup, Reachability
from workers.protocol.calls import CallState
from workers.protocol.parcel import Parcel
from workers.protocol.transfers import pieces


class Runner:
    is_gone = False


def join(chain, group="a"):
    member = ChainMember(Runner(), group)
    chain.members[member.peer] = member
    chain.choose_source(member, lambda peer: True)
    return member


@given(st.lists(st.binary(max_size=9), max_size=5), st.integers(0, 50), st.integers(1, 50))
def test_pieces_are_the_bytes_of_the_parts_end_to_end(parts, start, size):
    assert b"".join(pieces(list(map(memoryview, parts)), start, start + size)) == b"".join(parts)[start : start + size]


def test_hosts_form_one_chain_and_keep_to_their_group():
    chain = Chain()
    members = [join(chain) for _ in range(8)]
    assert [member.source for member in members] == [None, *members[:-1]]
    first_elsewhere = join(chain, "b")
    assert join(chain).source in members and join(chain, "b").source is first_elsewhere


@given(st.lists(st.tuples(st.sampled_from(["join", "die", "finish", "ask again"]), st.integers(0, 9)), max_size=40))
def test_nobody_ever_waits_for_itself(steps):
    chain = Chain()
    members = [join(chain)]
    for step, at in steps:
        member = members[at % len(members)]
        if step == "join":
            members.append(join(chain))
        elif step == "die":
            member.peer.is_gone = True
        elif step == "finish":
            member.is_whole, member.source = True, None
        elif not member.is_whole and not member.peer.is_gone:
            source = chain.choose_source(member, lambda peer: True)
            assert source is None or not source.peer.is_gone
        for one in members:
            upstream = [one]
            while upstream[-1].source is not None:
                assert upstream[-1].source not in upstream
                upstream.append(upstream[-1].source)


def test_a_walled_in_host_is_barred_alone_and_a_walled_in_group_as_a_whole():
    reach, (walled, *others) = Reachability(), [HostInGroup(f"n{number}", "a") for number in range(12)]
    for other in others[:2]:
        reach.note(walled, other, reached=False)
        reach.note(other, walled, reached=False)
    assert reach.is_barred(walled, others[5]) and reach.is_barred(others[5], walled)
    assert not reach.is_barred(others[0], others[1]) and not reach.is_barred(walled, walled)
    reach.note(others[0], others[1], reached=True)
    for number in range(5):
        reach.note(HostInGroup(f"far{number}", "b"), others[number], reached=False)
    assert reach.is_barred(HostInGroup("far9", "b"), others[9])
    assert not reach.is_barred(HostInGroup("far9", "b"), HostInGroup("far8", "b")) and not reach.is_barred(
        others[8], others[9]
    )


class Stage(Probe, Making):
    def __init__(self, target, *inputs):
        super().__init__(0, target)
        self.made = Located(0, None)
        self.made.users = set()
        self.spec = self.spec._replace(arguments=Parcel([memoryview(b"0")], [self.made, *inputs]))


def test_a_pipeline_waits_for_its_first_worker_but_not_for_ever():
    world = World()
    world.add_group(3)
    world.settle(2)
    stages = [Stage(3)]
    for _ in range(3):
        stages.append(Stage(None, stages[-1].made))
    for stage in stages:
        world.core.placement.submit(stage)
    world.advance(1)
    assert list(world.core.placement.workers[3].own) == stages[1:]
    world.core.membership.interrupt(stages[3])
    assert stages[3].state is CallState.ENDED
    stages[0].made.size = 10
    world.advance(0.1)
    assert stages[1].sent_to.id != 3 and stages[2].sent_to is None
    world.advance(1)
    assert stages[2].sent_to.id != 3
