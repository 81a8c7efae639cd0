"""The `setup` verb."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import JsonOption
from orchestrator.cli.output import Output
from orchestrator.contract.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.aws.clients import Aws

_COLOURS = {"Add": "green", "Modify": "yellow"}


def command(
    region: Annotated[str | None, typer.Option(help="Default: the AWS profile's.")] = None,
    vpc: Annotated[
        bool | None, typer.Option("--vpc/--no-vpc", help="Also make a private VPC, for jobs with `vpc: true`.")
    ] = None,
    data_buckets: Annotated[
        list[str] | None,
        typer.Option(
            "--data-bucket", metavar="NAME", help="Let jobs read this bucket too. Repeat it to name them all."
        ),
    ] = None,
    secret_prefix: Annotated[
        str | None, typer.Option(help="Let jobs read the secrets whose names start so. At first: orchestrator/")
    ] = None,
    supervisor: Annotated[
        bool | None,
        typer.Option(
            "--supervisor/--no-supervisor", help="Also deploy the function that relaunches runs and notifies."
        ),
    ] = None,
    email: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Mail `notify: sns` to this address; '' for none.")
    ] = None,
    topics: Annotated[
        list[str] | None,
        typer.Option("--topic", metavar="ARN", help="Let runs notify this SNS topic too. Repeat it to name them all."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the changes, and make none.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before making the changes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Create or update the account's bucket, repository, role and policy, and its supervisor.

    Safe to repeat: an option that is left out keeps its last value.
    """
    from orchestrator.aws.clients import Aws
    from orchestrator.aws.stack import stack_outputs

    aws, out = Aws(region), Output(as_json)
    parameters = {}
    if vpc is not None:
        parameters["CreateVpc"] = str(vpc).lower()
    if data_buckets:
        parameters["DataArns"] = _bucket_arns(aws, data_buckets)
        if dropped := _buckets_left_out(aws, parameters["DataArns"]):
            out.warn(f"jobs will no longer read {', '.join(dropped)}; repeat --data-bucket for each one to keep")
    if secret_prefix is not None:
        parameters["SecretPrefix"] = secret_prefix.removeprefix("/")
    parameters |= _supervisor_parameters(aws, out, supervisor, email, topics)
    is_ready = _change_stack(aws, parameters, out, dry_run=dry_run, yes=yes)

    outputs = stack_outputs(aws)
    if as_json:
        out.json(asdict(outputs) if outputs else None)
    elif outputs and is_ready:
        shown = {name: value for name, value in asdict(outputs).items() if name != "changed"}
        rows = {name: value if isinstance(value, str) else ", ".join(value) for name, value in shown.items()}
        out.table([(name.replace("_", " "), value) for name, value in rows.items() if value], indent="  ")
        out.say("submit and push find these by themselves. Attach the submitter policy to whoever will run them.")
        if email:
            out.say(f"AWS has mailed {email} a link. Nothing is delivered until it is followed, within two days.")
        out.say("Next: ", ("orchestrator doctor JOB.yaml", "bold"))


def _supervisor_parameters(
    aws: "Aws", out: Output, is_wanted: bool | None, email: str | None, topics: list[str] | None
) -> dict[str, str]:
    """Return the parameters for these options. A supervisor that is there is brought up to this release."""
    from orchestrator.aws.stack import describe_stack, parameters_of
    from orchestrator.aws.supervisor import is_newer, package_version
    from orchestrator.contract.relaunch import TOPIC_ARN

    parameters, deployed = {}, parameters_of(describe_stack(aws)).get("SupervisorVersion", "")
    if is_wanted is False:
        parameters["SupervisorVersion"] = ""
        if deployed:
            out.warn("runs that go on will be relaunched, and will notify, only while a client follows them")
    elif deployed and is_newer(deployed):
        raise UsageError("a later release deployed the stack's supervisor; upgrade orchestrator to change the stack")
    elif is_wanted or deployed:
        parameters["SupervisorVersion"] = package_version()
    if email and not parameters.get("SupervisorVersion"):
        raise UsageError("--email subscribes to the supervisor's topic; add --supervisor")
    if email and not re.fullmatch(r"[^@\s,<>]+@[^@\s,<>]+\.[^@\s,<>]+", email):
        raise UsageError(f"--email takes one address, and {email!r} is not one")
    if wrong := [topic for topic in topics or () if topic and not re.fullmatch(TOPIC_ARN, topic)]:
        raise UsageError(f"--topic takes the ARN of a standard SNS topic, and {wrong[0]!r} is not one")
    parameters |= {} if email is None else {"Email": email}
    return parameters | ({"TopicArns": ",".join(filter(None, topics))} if topics else {})


def _change_stack(aws: "Aws", parameters: dict[str, str], out: Output, *, dry_run: bool, yes: bool) -> bool:
    """Show the changes, make them if confirmed, and return True if the stack is now as asked."""
    from orchestrator.aws.stack_changes import propose

    with propose(aws, parameters) as proposal:
        if not proposal.changes:
            out.say(f"The stack in {aws.region} is up to date.")
            return True
        out.say(f"Changes to the stack in {aws.region}:")
        rows = [((one.action, _COLOURS.get(one.action, "red")), one.resource, one.kind) for one in proposal.changes]
        out.table(rows, indent="  ")
        if any(one.action == "Add" and one.kind == "AWS::EC2::VPCEndpoint" for one in proposal.changes):
            out.warn("the VPC's endpoints are billed by the hour, also while no job runs")
        if dry_run:
            return False
        if not yes and not out.confirm("Make these changes?"):
            out.say("Nothing was changed.")
            raise typer.Exit(1)
        out.note("Waiting for CloudFormation, which takes a minute or more. It goes on if you press Ctrl-C.")
        proposal.apply()
    out.say(("The stack is ready.", "bold green"))
    return True


def _buckets_left_out(aws: "Aws", arns: str) -> list[str]:
    from orchestrator.aws.stack import describe_stack, parameters_of

    before = parameters_of(describe_stack(aws))
    gone = set(before.get("DataArns", "").split(",")) - {*arns.split(","), ""}
    return sorted(arn.rpartition(":")[2] for arn in gone if not arn.endswith("/*"))


def _bucket_arns(aws: "Aws", buckets: list[str]) -> str:
    names = [bucket.removeprefix("s3://").rstrip("/") for bucket in buckets]
    for name in names:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
            raise UsageError(f"--data-bucket takes a bucket's name alone, and {name!r} is not one")
    partition = aws.session.get_partition_for_region(aws.region)
    return ",".join(f"arn:{partition}:s3:::{name}{objects}" for name in names for objects in ("", "/*"))
