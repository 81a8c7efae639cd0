from cfnlint import ManualArgs, lint

from orchestrator.aws.stack_changes import _definition, template
from tests.support.aws.policies import filled


def test_cfn_lint_finds_nothing():
    assert lint(template(), config=ManualArgs(regions=["us-east-1"], include_checks=["I"])) == []


def test_nor_in_what_is_sent_for_a_stack_without_a_supervisor():
    body = _definition({"SupervisorVersion": ""})["TemplateBody"]
    unused = ["W2001", "W8001"]  # the supervisor's parameters and conditions
    assert lint(body, config=ManualArgs(regions=["us-east-1"], ignore_checks=unused)) == [] and "Lambda" not in body


def test_the_bucket_is_private_encrypted_tls_only_and_kept(resources):
    bucket = resources["Bucket"]
    assert bucket["DeletionPolicy"] == bucket["UpdateReplacePolicy"] == "Retain"
    assert list(bucket["Properties"]["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert bucket["Properties"]["BucketEncryption"]["ServerSideEncryptionConfiguration"]
    [statement] = resources["BucketPolicy"]["Properties"]["PolicyDocument"]["Statement"]
    assert (statement["Effect"], statement["Condition"]) == ("Deny", {"Bool": {"aws:SecureTransport": "false"}})


def test_no_lifecycle_rule_deletes_a_file(resources):
    rules = resources["Bucket"]["Properties"]["LifecycleConfiguration"]["Rules"]
    assert rules
    assert not [key for rule in rules for key in rule if "Expiration" in key]


def test_the_third_subnet_needs_no_third_zone(resources):
    zones = [resources[f"Subnet{letter}"]["Properties"]["AvailabilityZone"] for letter in "ABC"]
    assert filled(zones, {"zones": ["a", "c"]}) == ["a", "c", "a"]
    assert filled(zones, {"zones": ["a", "b", "c", "d"]}) == ["a", "b", "c"]


def test_the_group_allows_all_traffic_to_and_from_itself(resources):
    group = {"Ref": "SecurityGroup"}
    for name, peer in (
        ("InboundFromNodes", "SourceSecurityGroupId"),
        ("OutboundToNodes", "DestinationSecurityGroupId"),
    ):
        assert resources[name]["Properties"] == {"GroupId": group, "IpProtocol": "-1", peer: group}
