"""The leader's decisions about the model, from what each node lists."""

import pytest

from orchestrator.contract.verdict import Verdict
from orchestrator.node.leader.model_files import assign_shares, last_warnings, model_failure
from orchestrator.node.model.folder import ModelListing, ModelShare
from orchestrator.node.outcome import Outcome
from tests.support.models import read, weights

TRUNCATED = weights("w")[:-10]
TEARDOWN = Verdict("teardown-crash", "rank 0 died on its way out", [0], ["algo-1"], [], "")


@pytest.fixture
def collect(make_node):
    """Return a function that ends a job on two nodes, and returns the nodes and their listings."""

    def run(model_from, *saves):
        nodes = {f"algo-{number + 1}": make_node(f"algo-{number + 1}", model_from=model_from) for number in range(2)}
        for node, files in zip(nodes.values(), saves, strict=True):
            node.attempt(files)
            node.end()
        return nodes, {host: node.listing for host, node in nodes.items()}

    return run


def test_no_node_s_file_lands_on_another_s_file_or_folder(collect):
    own = {"same": b"1", "file": b"1", "folder/a": b"1"}
    nodes, listings = collect("all", own, {"same": b"2", "file/a": b"2", "folder": b"2", "shard": b"2"})
    for host, share in assign_shares(listings, "all").items():
        nodes[host].folder.apply_share(share.keep, share.drop)
    assert [read(node.model) for node in nodes.values()] == [own, {"shard": b"2"}]
    assert sorted(path.name for path in nodes["algo-2"].model.iterdir()) == ["shard"]
    assert sorted(read(nodes["algo-2"].output)) == ["algo-2/model/file/a", "algo-2/model/folder", "algo-2/model/same"]


def test_nothing_is_dropped_for_a_leader_that_did_not_answer():
    shares = assign_shares({"algo-1": ModelListing(), "algo-2": ModelListing(["a"])}, "leader")
    assert shares["algo-2"] == ModelShare(keep=[], drop=[])


@pytest.mark.parametrize(
    ("model_from", "saves", "blamed"),
    [
        ("leader", ({"model.pt": TRUNCATED}, {}), ["algo-1"]),
        ("leader", ({"model.pt": b"w"}, {"shard.pt": TRUNCATED}), None),
        ("all", ({"model.pt": b"w"}, {"shard.pt": TRUNCATED}), ["algo-2"]),
        ("all", ({"model.pt": b"w"}, {"model.pt": TRUNCATED}), None),
    ],
)
def test_a_truncated_file_fails_the_job_only_if_it_is_part_of_the_model(collect, model_from, saves, blamed):
    verdict = model_failure(collect(model_from, *saves)[1], model_from, None)
    assert (verdict and verdict.nodes) == blamed


def test_a_truncated_model_is_reported_once(collect):
    listings = collect("leader", {"model.pt": TRUNCATED}, {})[1]
    verdict = model_failure(listings, "leader", TEARDOWN)
    assert (verdict.cause, verdict.evidence) == ("model-incomplete", [TEARDOWN.summary])
    assert last_warnings(listings, "leader", Outcome("failed", verdict), True) == []
    (warning,) = last_warnings(listings, "leader", Outcome("stopped"), True)
    assert warning.summary == "the job ended during a save, so model files on algo-1 are truncated: model.pt"


def test_an_empty_file_is_doubted_only_when_the_job_was_cut_off(collect):
    listings = collect("leader", {"model.pt": b"", "train.log": b""}, {})[1]
    assert model_failure(listings, "leader", None) is None
    assert last_warnings(listings, "leader", Outcome("completed"), True) == []
    (warning,) = last_warnings(listings, "leader", Outcome("stopped"), True)
    assert warning.summary.endswith("are empty or were open at the kill: model.pt")
