"""Workers find the driver with no settings, or the error says what was tried."""

import sys

import pytest

IPV4 = ("10.1.0.1/24", "10.1.0.2/24")
IPV6 = ("fd00:1::1/64", "fd00:1::2/64")

ANOTHER_DRIVER = """
import sys, managers, workers
workers.Cluster(listen=9000).add_workers(managers.ExternalManager())
print(flush=True)
sys.stdin.read()
"""


def hosts_of(addresses):
    return [address.partition("/")[0] for address in addresses]


def lay_dead_ends(network):
    """Addresses of the desk that, from the node, have no route, lose packets, or lead to a server that says nothing."""
    network.cable("unrouted", "10.7.0.1/24", None)
    network.cable("lossy", "10.8.0.1/24", "10.8.0.2/24")
    network.node.run("ip neighbour add 10.8.0.1 lladdr 02:00:00:00:00:99 dev lossy")
    network.cable("docker0", "172.17.0.1/16", "172.17.0.1/16")
    network.node.listen_silently("172.17.0.1", 9000)


def test_the_one_good_address_among_many_is_found_without_waiting_for_the_others(network):
    lay_dead_ends(network)
    network.cable("good", *IPV4)
    network.run("""
        group = Cluster(listen=9000).add_workers(OnNode(2), connect_timeout=20)
        assert connection(group)[1] == ("10.1.0.1", 9000)
    """)


def test_ipv6_alone_is_enough(network):
    network.cable("eth0", *IPV6)
    network.run("assert connection(Cluster(listen=9000).add_workers(OnNode()))[1] == ('fd00:1::1', 9000)")


def test_a_worker_with_several_good_paths_joins_once(network):
    network.cable("first", *IPV4)
    network.cable("second", *IPV6)
    done = network.run("""
        group = add_workers(OnNode(2))
        connection(group)
        assert list(group) == [2, 3]
    """)
    assert done.stderr == ""


@pytest.mark.parametrize("addresses", [IPV4, IPV6], ids=["IPv4", "IPv6"])
def test_the_driver_dials_workers_that_cannot_reach_it(network, addresses):
    network.cable("eth0", *addresses)
    network.desk.drop_new_connections()
    network.run(f"""
        own, drivers = connection(Cluster(listen=9000).add_workers(OnNode(2), connect_timeout=20))
        assert [drivers[0], own[0]] == {hosts_of(addresses)} and drivers[1] != 9000
    """)


def test_another_driver_on_the_nodes_own_port_does_not_end_the_search(network):
    network.cable("eth0", *IPV4)
    network.desk.drop_new_connections()
    network.node.start(sys.executable, "-c", ANOTHER_DRIVER)
    network.run("connection(Cluster(listen=9000).add_workers(OnNode(), connect_timeout=20))")


def test_a_driver_that_listens_on_its_name_is_joined_though_that_is_loopback_for_itself(network):
    network.cable("eth0", *IPV4)
    network.node.hosts.write_text("10.1.0.1 desk\n")
    network.run("connection(Cluster(listen='desk').add_workers(OnNode(), connect_timeout=10))")


def test_listen_takes_an_address_a_name_an_interface_and_ports(network):
    network.cable("eth0", *IPV4)
    network.cable("ib0", "10.2.0.1/24", "10.2.0.2/24")
    network.cable("six", *IPV6)
    network.desk.listen_silently("0.0.0.0", 9000)
    for host in (network.desk, network.node):
        host.hosts.write_text("fd00:1::1 desk-six\n")
    network.run("""
        def address(listen):
            with Cluster(listen=listen):
                add_workers(manager := ExternalManager())
                return manager.address

        assert address("10.1.0.1").startswith("10.1.0.1:")
        assert address("[fd00:1::1]:9005") == address("six:9005") == "[fd00:1::1]:9005"
        assert address("desk-six:9005") == "desk-six:9005"
        assert address(("ib0", range(9000, 9003))) == "10.2.0.1:9001"
        assert set(address("9000-9002").split(",")) == {
            "10.1.0.1:9001", "10.2.0.1:9001", "[fd00:1::1]:9001", "127.0.0.1:9001"
        }
        with Cluster(listen="ib0:9000-9002"):
            assert connection(add_workers(OnNode()))[1] == ("10.2.0.1", 9001)
            assert socket.socket().connect_ex(("10.1.0.1", 9001))
    """)


def test_a_listen_that_cannot_work_is_explained(network):
    network.cable("eth0", *IPV4)
    network.cable("bare", None, None)
    network.desk.listen_silently("0.0.0.0", 9000)
    errors = network.run("""
        for listen in "ib0", "10.5.5.5", "bare", 9000:
            try:
                Cluster(listen=listen).add_workers(OnNode())
            except LaunchError as error:
                print(error)
    """).stdout.splitlines()
    causes = ["cannot listen on ib0", "cannot listen on 10.5.5.5", "bare: it has no address", "port 9000 is not free"]
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error
    assert all("eth0 (10.1.0.1)" in error for error in errors[:3])


def test_with_no_path_the_error_lists_each_address_and_its_outcome(network):
    lay_dead_ends(network)
    network.cable("eth0", *IPV4)
    network.desk.drop_new_connections()
    network.node.drop_new_connections()
    error = network.run("""
        try:
            Cluster(listen=9000).add_workers(OnNode(), connect_timeout=5)
        except LaunchError as error:
            print(error)
    """).stdout
    from_the_node, _, from_the_desk = error.partition("The driver in turn tried")
    for outcome in (
        "10.7.0.1:9000 (Network is unreachable)",
        "10.8.0.1:9000 (no answer)",
        "10.1.0.1:9000 (no answer)",
        "172.17.0.1:9000 (connected, but silent)",
        "127.0.0.1:9000 (connection refused)",
    ):
        assert outcome in from_the_node, error
    for text in ("10.1.0.2:", "(no answer)", "node:", "Cluster(listen=)"):
        assert text in from_the_desk, error
