import asyncio
import socket

from orchestrator.node.config.topology import Topology
from orchestrator.node.leader.cluster import Cluster
from orchestrator.node.link import wire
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
