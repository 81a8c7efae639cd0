"""Exits, transports and the preflight."""

from dataclasses import replace

import pytest

from orchestrator.backends.sagemaker import pools
from orchestrator.contract.verdict import Verdict
from orchestrator.diagnosis.causes import ON_OTHER_INSTANCES
from orchestrator.diagnosis.evidence import blame_nodes
from orchestrator.diagnosis.exits import explain_exception, explain_exit
from orchestrator.diagnosis.preflight import NodeFacts, check_nodes
from orchestrator.diagnosis.transports import TransportTestResult, left_to_try, locate_fault, transports


@pytest.mark.parametrize(
    ("code", "tail", "out_of_memory", "cause"),
    [
        (-9, [], True, "host-oom"),
        (-9, [], None, "host-oom"),
        (-9, [], False, "external-signal"),
        (-15, ["CUDA out of memory. Tried to allocate 2 GiB"], False, "external-signal"),
        (-6, ["malloc_consolidate(): invalid chunk size"], False, "native-crash"),
        (
            -6,
            ["Watchdog caught collective operation timeout: WorkNCCL(SeqNum=13, OpType=ALLREDUCE)"],
            False,
            "collective-timeout",
        ),
        (2, ["train.py: error: unrecognized arguments: --lr"], False, "bad-arguments"),
        (-11, ["ModuleNotFoundError: No module named 'apex'", "step 1"], False, "native-crash"),
        (1, ["CUDA out of memory.", "Traceback (most recent call last):", "KeyError: 1"], False, "user-exception"),
        (1, ["no data"], False, "user-exception"),
    ],
)
def test_an_exit_is_explained(code, tail, out_of_memory, cause):
    assert explain_exit(code, tail, out_of_memory)[0] == cause


def test_a_connection_of_the_scripts_own_is_no_echo():
    error = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert explain_exception(error, ["/usr/lib/python3.11/ssl.py", error])[0] == "user-exception"


def test_transports_come_in_the_documented_order():
    ladder = [each.variables for each in transports(efa=True, allow_gloo=True)]
    assert [list(variables)[-1:] for variables in ladder] == [
        [],
        ["NCCL_P2P_DISABLE"],
        ["NCCL_SHM_DISABLE"],
        ["NCCL_NET_PLUGIN"],
        ["NCCL_NET_PLUGIN"],
        ["ORCHESTRATOR_FORCE_GLOO"],
    ]
    assert len(transports(efa=False, allow_gloo=False)) == 3


@pytest.mark.parametrize(
    ("trial", "variables"),
    [
        (TransportTestResult("between", 1), {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}),
        (TransportTestResult("within", cause="efa-failure"), {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}),
        (TransportTestResult("within"), {"NCCL_P2P_DISABLE": "1"}),
        (TransportTestResult("all", cause="p2p-failure"), {"NCCL_P2P_DISABLE": "1"}),
    ],
)
def test_a_fault_between_nodes_leaves_the_gpus_of_each_at_full_speed(trial, variables):
    ladder = transports(efa=True, allow_gloo=True)
    left = left_to_try(ladder, {"a": [TransportTestResult("all")], "b": [trial]})
    assert left[0].variables == variables
    assert sorted(each.name for each in left) == sorted(each.name for each in ladder[1:])


def test_a_transport_fault_is_located_at_the_earliest_stage():
    late = TransportTestResult("all")
    within = locate_fault({"a": [TransportTestResult("between", 1), late], "b": [TransportTestResult("within", 1)] * 2})
    assert (within.cause, within.nodes) == ("p2p-failure", ["b"])
    between = locate_fault(
        {
            "a": [TransportTestResult("between", 2)],
            "b": [late],
            "c": [TransportTestResult("between", 2)],
            "d": [TransportTestResult("between", 3)],
        }
    )
    assert between.nodes == ["c"]
    assert locate_fault({"a": [TransportTestResult("done")], "b": [TransportTestResult("done")]}) is None


GOOD = NodeFacts(4, 4, "2.13.0", "abc", False, 8 << 30, {"/opt/ml/model": 50 << 30})


@pytest.mark.parametrize(
    ("odd", "failure", "warnings"),
    [
        ({}, None, []),
        ({"gpus": 3, "procs": 3}, "nodes-differ", ["nodes-differ"]),
        ({"gpus": 8}, None, ["nodes-differ"]),
        ({"torch": "2.2.0"}, "nodes-differ", []),
        ({"free_disk": {"/tmp": 0}}, "disk-full", ["disk-full"]),
        ({"free_for_code": {"/opt/ml/code": 0}}, None, ["disk-full"]),
        ({"free_shm": 64 << 20}, None, ["shm-exhausted"]),
    ],
)
def test_the_preflight_names_the_odd_node(odd, failure, warnings):
    failed, warned = check_nodes({"algo-1": GOOD, "algo-2": replace(GOOD, **odd), "algo-3": GOOD})
    assert (failed and failed.cause, [each.cause for each in warned]) == (failure, warnings)
    assert all(each.nodes == ["algo-2"] and each.advice for each in filter(None, [failed, *warned]))


def test_advice_that_promises_other_instances_is_given_where_their_pool_is_released():
    verdicts = [
        blame_nodes(cause, ["algo-2"], "algo-2: failed") for cause in ("gpu-fault", "node-lost", "nodes-differ")
    ]
    verdicts += [check_nodes({"algo-1": GOOD, "algo-2": replace(GOOD, procs=3)})[0]]
    verdicts += [
        locate_fault({"algo-1": [TransportTestResult("between", 1)], "algo-2": [TransportTestResult("between", 1)]})
    ]
    for verdict in (Verdict.from_failure_text(each.failure_text()) for each in verdicts):
        assert ON_OTHER_INSTANCES in verdict.advice
        assert pools._blames_a_machine(verdict)
