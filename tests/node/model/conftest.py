import os

import pytest

from tests.support.models import ModelNode


@pytest.fixture
def make_node(tmp_path):
    """Return a function that makes one node's real model folder, under a plan."""
    nodes, null = [], os.open(os.devnull, os.O_WRONLY)

    def make(host="algo-1", **plan):
        nodes.append(ModelNode(tmp_path / host, host, null, **plan))
        return nodes[-1]

    yield make
    for node in nodes:
        node.close()
    os.close(null)


@pytest.fixture
def node(make_node):
    return make_node()
