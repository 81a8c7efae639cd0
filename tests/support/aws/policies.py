"""IAM policies: a small evaluator, those of the stack, and what AmazonSageMakerFullAccess allows."""

import re
from fnmatch import fnmatchcase
from functools import cache

from orchestrator.aws.stack_changes import template


def allows(statements, action, resource, context=None):
    """Evaluate a policy. Only what the policies here use is known, and anything else raises."""

    def applies(statement):
        assert statement.keys() <= {"Sid", "Effect", "Action", "Resource", "Condition"}, statement
        return (
            any(fnmatchcase(action.lower(), pattern.lower()) for pattern in listed(statement["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in listed(statement["Resource"]))
            and all(_holds(*condition, context or {}) for condition in statement.get("Condition", {}).items())
        )

    return {statement["Effect"] for statement in statements if applies(statement)} == {"Allow"}


def allow(actions, *resources, **more):
    return {"Effect": "Allow", "Action": actions.split(), "Resource": list(resources or ["*"]), **more}


def deny(actions):
    return allow(actions) | {"Effect": "Deny"}


def listed(value):
    return value if isinstance(value, list) else [value]


def stack_policies(bucket, role, region="us-east-1", data_buckets=()):
    """Return the statements of the submitter policy and the execution role, as CloudFormation fills them in."""
    resources, names = _template()["Resources"], _names(bucket, role, region, data_buckets)
    policies = resources["SubmitterPolicy"]["Properties"], resources["ExecutionRole"]["Properties"]["Policies"][0]
    return [filled(policy["PolicyDocument"]["Statement"], names) for policy in policies]


def supervisor_policy(bucket, role, region="us-east-1", topics=""):
    names = _names(bucket, role, region) | {"TopicArns": topics, "SupervisorLog": "/orchestrator/supervisor"}
    names["Topic"] = f"arn:aws:sns:{region}:{names['AWS::AccountId']}:orchestrator"
    (policy,) = _template()["Resources"]["SupervisorRole"]["Properties"]["Policies"]
    return filled(policy["PolicyDocument"]["Statement"], names)


def _names(bucket, role, region, data_buckets=()):
    account = role.split(":")[4]
    names = {name: parameter["Default"] for name, parameter in _template()["Parameters"].items()}
    names |= {"AWS::Partition": "aws", "AWS::Region": region, "AWS::AccountId": account}
    names |= {"AWS::StackId": f"arn:aws:cloudformation:{region}:{account}:stack/orchestrator/id"}
    names |= {"Bucket.Arn": f"arn:aws:s3:::{bucket}", "ExecutionRole.Arn": role}
    names["DataArns"] = ",".join(f"arn:aws:s3:::{name}{part}" for name in data_buckets for part in ("", "/*"))
    return names


# Our own summary of version 29, for the services that a training job touches. It has no logs:FilterLogEvents,
# s3:GetObjectTagging, iam:GetRole or ssm:GetParameter, and nothing for quotas, prices or describing a stack.
SAGEMAKER_FULL_ACCESS = [
    allow("sagemaker:*"),
    allow("iam:PassRole", Condition={"StringEquals": {"iam:PassedToService": "sagemaker.amazonaws.com"}}),
    allow("iam:ListRoles cloudwatch:PutMetricData secretsmanager:ListSecrets"),
    allow("logs:Describe* logs:GetLogEvents logs:CreateLogGroup logs:CreateLogStream logs:PutLogEvents"),
    allow("s3:ListBucket s3:GetBucketLocation s3:ListAllMyBuckets s3:CreateBucket"),
    allow(
        "s3:GetObject s3:PutObject s3:DeleteObject s3:AbortMultipartUpload",
        *(f"arn:aws:s3:::*{word}*" for word in ("sagemaker", "Sagemaker", "SageMaker", "aws-glue")),
    ),
    allow("ecr:Describe* ecr:CreateRepository ecr:GetAuthorizationToken"),
    allow("ecr:BatchCheckLayerAvailability ecr:BatchGetImage ecr:GetDownloadUrlForLayer"),
    allow(
        "ecr:InitiateLayerUpload ecr:UploadLayerPart ecr:CompleteLayerUpload ecr:PutImage",
        "arn:aws:ecr:*:*:repository/*sagemaker*",
    ),
    allow("secretsmanager:GetSecretValue", "arn:aws:secretsmanager:*:*:secret:AmazonSageMaker-*"),
    allow("ec2:CreateNetworkInterface ec2:CreateNetworkInterfacePermission"),
    allow("ec2:DeleteNetworkInterface ec2:DeleteNetworkInterfacePermission ec2:DescribeNetworkInterfaces"),
    allow("ec2:DescribeVpcs ec2:DescribeSubnets ec2:DescribeSecurityGroups ec2:DescribeDhcpOptions"),
]


def _holds(operator, wanted, context):
    assert operator == "StringEquals", operator
    return all(context.get(key) in listed(values) for key, values in wanted.items())


@cache
def _template():
    from cfnlint.decode import cfn_yaml

    return cfn_yaml.loads(template())


def filled(value, names):
    """Return the value with CloudFormation's functions evaluated."""
    if isinstance(value, list):
        return [filled(member, names) for member in value]
    if not isinstance(value, dict):
        return value
    value = {key: filled(member, names) for key, member in value.items()}
    match list(value.items()):
        case [("Ref" | "Fn::GetAtt", name)]:
            return names[".".join(listed(name))]
        case [("Fn::Sub", text)]:
            return re.sub(r"\$\{(.+?)\}", lambda match: names[match[1]], text)
        case [("Fn::Split", [separator, text])]:
            return text.split(separator)
        case [("Fn::Join", [separator, texts])]:
            return separator.join(texts)
        case [("Fn::Select", [index, members])]:
            return members[index]
        case [("Fn::GetAZs", _)]:
            return names["zones"]
        case [("Fn::Equals", [first, second])]:
            return first == second
        case [("Fn::Not", [condition])]:
            return not condition
        case [("Fn::If", [condition, then, otherwise])]:
            return then if filled(_template()["Conditions"][condition], names) else otherwise
    return value
