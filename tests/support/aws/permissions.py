"""Who makes a call, what IAM would ask of it, and the refusal if the caller's policy does not grant that."""

import io
import json
import re
from dataclasses import dataclass, field
from html import escape
from urllib.parse import parse_qsl, unquote

from tests.support.aws.policies import allows
from tests.support.aws.server import Refusal

ACCOUNT = "123456789012"
PRINCIPALS = {}  # by access key. Any other key is the administrator's, with which tests set things up

_BUCKET_ACTIONS = {"HEAD": "ListBucket", "GET": "ListBucket", "GET location": "GetBucketLocation"}
_BUCKET_ACTIONS |= {"PUT": "CreateBucket"}
_OBJECT_ACTIONS = {"HEAD": "GetObject", "GET": "GetObject", "GET tagging": "GetObjectTagging"}
_OBJECT_ACTIONS |= dict.fromkeys(("PUT", "PUT uploadId", "POST uploads", "POST uploadId"), "PutObject")
_OBJECT_ACTIONS |= {"DELETE": "DeleteObject", "DELETE uploadId": "AbortMultipartUpload"}
_S3_OPTIONS = {"list-type", "prefix", "delimiter", "max-keys", "continuation-token", "encoding-type", "partNumber"}


@dataclass
class Principal:
    """A user or role, with its policy and a record of what it was granted and denied."""

    arn: str
    statements: list  # a test may add to them
    granted: set = field(default_factory=set)  # the actions that it has used
    denied: list = field(default_factory=list)  # each an action and a resource

    def require(self, action, resource="*", context=None):
        if action != "sts:GetCallerIdentity" and not allows(self.statements, action, resource, context):
            self.denied.append((action, resource))
            raise Refusal(
                "AccessDeniedException",
                f"User: {self.arn} is not authorized to perform: {action} on resource: {resource} "
                f"because no identity-based policy allows the {action} action",
            )
        self.granted.add(action)


def authorize(authorization, operation, parameters):
    """Refuse a call that the signer of its Authorization header may not make. For any service but S3."""
    principal, region, service = _signer(authorization)
    for need in _needs(service, operation, parameters, region) if principal else ():
        principal.require(*need)


def guarded(moto):
    """Wrap moto's WSGI application in the same checks, and simulate policies, which moto cannot."""

    def application(environ, start_response):
        principal, _, service = _signer(environ.get("HTTP_AUTHORIZATION", ""))
        try:
            answer = principal and (_check_s3(principal, environ) if service == "s3" else _check_call(environ))
            status, body = "200 OK", answer
        except Refusal as refusal:
            status, body = "403 Forbidden", _denial(service, "HTTP_X_AMZ_TARGET" in environ, refusal.message)
        if not body:
            return moto(environ, start_response)
        start_response(status, [("Content-Length", str(len(body.encode())))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body.encode()]

    return application


def _signer(authorization):
    scope = re.search(r"Credential=([^/]+)/[0-9]+/([^/]+)/([^/]+)/", authorization)
    return (PRINCIPALS.get(scope[1]), scope[2], scope[3]) if scope else (None, "", "")


def _needs(service, operation, parameters, region):
    """Yield each action that a call needs, with its resource. A call that names none needs the action on `*`."""
    action, here = f"{service}:{operation}", f"arn:aws:{service}:{region}:{parameters.get('registryId', ACCOUNT)}"
    match service, parameters:
        case "sagemaker", {"TrainingJobName": name}:
            yield action, (job := f"{here}:training-job/{name.lower()}")
            if "RoleArn" in parameters:
                yield "iam:PassRole", parameters["RoleArn"], {"iam:PassedToService": "sagemaker.amazonaws.com"}
            if parameters.get("Tags"):
                yield "sagemaker:AddTags", job
            if plan := parameters.get("ResourceConfig", {}).get("TrainingPlanArn"):
                yield action, plan
        case "sagemaker", {"TrainingPlanName": name}:
            yield action, f"{here}:training-plan/{name}"
        case "sns", {"TopicArn": topic}:
            yield action, topic
        case "logs", {"logGroupName": group}:
            yield action, f"{here}:log-group:{group}:log-stream:{parameters.get('logStreamName', '')}"
        case "ecr", {"repositoryName": name} | {"repositoryNames": [name]}:
            yield action, f"{here}:repository/{name}"
        case "secretsmanager", {"SecretId": name}:
            yield action, name if name.startswith("arn:") else f"{here}:secret:{name}-AbCdEf"
        case "ssm", {"Name": name}:
            yield action, name if name.startswith("arn:") else f"{here}:parameter/{name.removeprefix('/')}"
        case "cloudformation", {"StackName": name}:
            yield action, f"{here}:stack/{name}/id"
        case "iam", {"RoleName": name}:
            yield action, f"arn:aws:iam::{ACCOUNT}:role/{name}"
        case "iam", {"PolicySourceArn": arn}:
            yield action, arn
        case _:
            yield action, "*"


def _check_s3(principal, environ):
    path = environ["PATH_INFO"].encode("latin-1").decode().strip("/")
    query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
    call = " ".join([environ["REQUEST_METHOD"], *sorted(query.keys() - _S3_OPTIONS)])
    action = (_OBJECT_ACTIONS if "/" in path else _BUCKET_ACTIONS).get(call, call) if path else "ListAllMyBuckets"
    principal.require(f"s3:{action}", f"arn:aws:s3:::{path}")
    if source := environ.get("HTTP_X_AMZ_COPY_SOURCE"):
        principal.require("s3:GetObject", f"arn:aws:s3:::{unquote(source).lstrip('/')}")


def _check_call(environ):
    """Authorize a call, and return its response if moto cannot give one."""
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    environ["wsgi.input"] = io.BytesIO(body)
    target = environ.get("HTTP_X_AMZ_TARGET")
    parameters = json.loads(body) if target else dict(parse_qsl(body.decode()))
    operation = target.rpartition(".")[2] if target else parameters["Action"]
    authorize(environ["HTTP_AUTHORIZATION"], operation, parameters)
    if operation != "SimulatePrincipalPolicy":
        return None
    role = next(one for one in PRINCIPALS.values() if one.arn == parameters["PolicySourceArn"])
    is_allowed = allows(role.statements, parameters["ActionNames.member.1"], parameters["ResourceArns.member.1"])
    decision = f"<member><EvalDecision>{'allowed' if is_allowed else 'implicitDeny'}</EvalDecision></member>"
    result = f"<{operation}Result><EvaluationResults>{decision}</EvaluationResults></{operation}Result>"
    return f"<{operation}Response>{result}</{operation}Response>"


def _denial(service, is_json, message):
    if is_json:
        return json.dumps({"__type": "AccessDeniedException", "message": message})
    code = "UnauthorizedOperation" if service == "ec2" else "AccessDenied"
    error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    around = {"s3": "{}", "ec2": "<Response><Errors>{}</Errors></Response>"}
    return around.get(service, "<ErrorResponse>{}</ErrorResponse>").format(error)
