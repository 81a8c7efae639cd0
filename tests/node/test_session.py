import asyncio
import socket

from orchestrator.node.config.attempt import AttemptConfig
from orchestrator.node.config.topology import Topology
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.link import wire
from orchestrator.node.messages import NumberedOrder
from orchestrator.node.orders import Order, StartWorkers
from orchestrator.node.session import Downlinks
from orchestrator.node.system.clock import Clock


def test_a_node_that_hangs_up_is_gone_only_once_its_port_is_closed():
    async def hang_up(listener):
        endpoints = {"algo-1": ("127.0.0.1", 0), "algo-2": listener.getsockname()}
        connector = wire.Connector(Topology("algo-1", list(endpoints), "lo", endpoints, {}), "127.0.0.1", "run")
        cluster = Cluster(list(endpoints), Clock())
        leaders_end, nodes_end = socket.socketpair()
        serving = asyncio.create_task(Downlinks(cluster, connector).serve("algo-2", leaders_end))
        with nodes_end:
            nodes_end.sendall(wire.encode({}))
            await cluster.wakeup.wait(60)
        for _ in range(2):
            (await asyncio.to_thread(listener.accept))[0].close()
            assert not cluster.members["algo-2"].closed
        listener.close()
        await asyncio.wait_for(serving, 60)
        assert cluster.members["algo-2"].closed

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        asyncio.run(hang_up(listener))


def test_an_order_is_packed_once_however_often_its_node_reconnects(monkeypatch):
    """Packing a large checkpoint's files for every node again would time the others out, and so never end."""
    packed, to_message = [], Order.to_message
    monkeypatch.setattr(Order, "to_message", lambda order: packed.append(order) or to_message(order))

    async def connect_three_times():
        cluster = Cluster(["algo-1", "algo-2"], Clock())
        cluster.set_orders({"algo-2": StartWorkers("last.pt")}, AttemptConfig())
        for _ in range(3):
            leaders_end, nodes_end = socket.socketpair()
            with nodes_end:
                nodes_end.sendall(wire.encode({}) + wire.encode({"reconnecting": True}))
                await Downlinks(cluster, None).serve("algo-2", leaders_end)
                assert NumberedOrder.from_dict(wire.decode(nodes_end.recv(4096))).order == StartWorkers("last.pt")

    asyncio.run(connect_three_times())
    assert len(packed) == 1
