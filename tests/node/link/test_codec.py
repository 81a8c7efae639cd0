"""Every order and call, and its result, through JSON and back."""

import json
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.contract.checkpoints import Manifest, SavedFile
from orchestrator.contract.verdict import Verdict
from orchestrator.node import orders
from orchestrator.node.checkpoints import messages
from orchestrator.node.checkpoints.listing import FileInfo, Listing
from orchestrator.node.checkpoints.state import CheckpointState
from orchestrator.node.link.calls import Call
from orchestrator.node.link.codec import pack
from orchestrator.node.link.wire import ProtocolError
from orchestrator.node.outcome import Outcome

FILES = {"step-1/a.pt": SavedFile(3, 7, written=9, host="algo-2", save=1)}
MANIFEST = Manifest(2, "step-1", 1, 5.0, FILES)
# Types with a stored format of their own, which not every value fits.
EXAMPLES = {
    Manifest: MANIFEST,
    CheckpointState: CheckpointState("run", 1, commits=[MANIFEST]),
    Listing: Listing({"a.pt": FileInfo(3, 7, 9, mentions=("step-1",))}, ["step-1"]),
    Outcome: Outcome("failed", Verdict("unknown", "summary", [1], ["algo-2"])),
    Any: 1,
    float: 0.5,
}


def values(kind):
    """Values of that type, with every field filled in."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in EXAMPLES:
        return st.just(EXAMPLES[kind])
    if origin is UnionType:
        return st.one_of(*map(values, arguments))
    if origin is list:
        return st.lists(values(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(st.sampled_from("ab"), values(arguments[1]))
    if is_dataclass(kind):
        return st.builds(kind, **{name: values(hint) for name, hint in get_type_hints(kind).items()})
    return st.sampled_from({str: ["", "é"], int: [0, 1 << 62], bool: [False, True], NoneType: [None]}[kind])


def sent(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("kind", [*orders.Order.__subclasses__(), *Call.__subclasses__()])
@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_request_and_its_result_arrive_as_they_were_sent(kind, data):
    request, result = data.draw(values(kind)), data.draw(values(get_args(kind.__orig_bases__[0])[0]))
    assert kind.__base__.from_message(sent(request.to_message())) == request
    assert request.unpack_result(sent(pack(result))) == result


@pytest.mark.parametrize(
    "message",
    [
        {},
        {"kind": "Dance", "fields": {}},
        messages.WaitForSync().to_message(),  # a call, not an order
        {"kind": "StartWorkers", "fields": {}},
        {"kind": "StartWorkers", "fields": {"checkpoint": 1}},
        {"kind": "StartWorkers", "fields": {"checkpoint": "", "other": 1}},
        {"kind": "SaveResults", "fields": {"checkpoint_files": "a.pt"}},
    ],
)
def test_what_is_no_order_is_a_protocol_error(message):
    with pytest.raises(ProtocolError):
        orders.Order.from_message(message)
