"""The stand-ins put together, with a bucket and an image to submit to."""

import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from functools import cache

import boto3
import pytest
import tenacity

from orchestrator.aws import clients
from tests.support.aws.catalog import Catalog
from tests.support.aws.cloudwatch import CloudWatch
from tests.support.aws.endpoint import moto_url
from tests.support.aws.permissions import ACCOUNT, PRINCIPALS, Principal, authorize
from tests.support.aws.policies import SAGEMAKER_FULL_ACCESS, allow, stack_policies, supervisor_policy
from tests.support.aws.runner import Runner
from tests.support.aws.server import Server
from tests.support.aws.training import TrainingApi

_STOOD_IN = ("SAGEMAKER", "CLOUDWATCH_LOGS", "SERVICE_QUOTAS", "PRICING")


@pytest.fixture
def account(monkeypatch):
    """Yield an Account that this process and its children talk to. This process can then resolve no other host."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"a call was aimed at {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(clients, "_TRAINING_LIMITERS", {})  # the stand-in has no such rates, and waiting is slow
    with Account() as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def no_backoff(monkeypatch):
    """Make this process's retries follow each other at once."""
    monkeypatch.setattr(tenacity.wait_random_exponential, "__call__", lambda *_: 0)


class Account:
    """A fake AWS account. moto is shared by a process's accounts, so each has a bucket and a repository of its own.

    The submitter and the execution role may do anything, until `as_in_the_stack` or `as_in_studio` is called.
    """

    region = "us-east-1"
    role = "arn:aws:iam::123456789012:role/train"

    def __init__(self):
        self.runs_jobs = True  # else a job stays in Starting until the test moves it on
        self.syncs_checkpoints = True
        self.python = sys.executable  # what the containers find on their PATH
        self.runners = {}
        self.logs, self.catalog = CloudWatch(), Catalog()
        self.env = {"AWS_ENDPOINT_URL": moto_url(), "AWS_DEFAULT_REGION": self.region}
        self._cleanup = ExitStack()
        self.submitter = Principal(f"arn:aws:iam::{ACCOUNT}:user/test", [allow("*")])
        self.execution_role = Principal(self.role, [allow("*")])
        self.role_key = self._key_for(self.execution_role)
        self.env |= {"AWS_ACCESS_KEY_ID": self._key_for(self.submitter), "AWS_SECRET_ACCESS_KEY": "testing"}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        self.s3 = self.client("s3")
        self.role_s3 = self.client("s3", key=self.role_key)  # for what SageMaker itself does in a job's name
        self.training = TrainingApi(self.role_s3, self.execution_role, self.catalog, self.region, self._run)
        self.jobs = self.training.jobs
        self.server = Server(authorize, self.training, self.logs, self.catalog)
        self.env |= {f"AWS_ENDPOINT_URL_{service}": self.server.url for service in _STOOD_IN}
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.s3.create_bucket(Bucket=self.bucket)
        self.image = self._push_image()

    @property
    def settings(self):
        """The arguments that make `submit` send a job file to this account."""
        values = {"region": self.region, "role": self.role, "bucket": self.bucket}
        return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]

    def as_in_the_stack(self, data_buckets=(), supervisor=None):
        """Create the stack as `setup` would, and give each side only its policy from the template.

        With `supervisor`, a version, the stack has a topic too, and `supervisor_key` is that of the function's role.
        """
        self._make_role()
        repository = f"{self.image.partition('/')[0]}/orchestrator"
        outputs = {"RoleArn": self.role, "Bucket": self.bucket, "RepositoryUri": repository}
        if supervisor:
            sns = self.client("sns")
            self.topic = sns.create_topic(Name="orchestrator")["TopicArn"]
            self._cleanup.callback(sns.delete_topic, TopicArn=self.topic)
            outputs |= {"TopicArn": self.topic, "SupervisorVersion": supervisor}
            self.supervisor_role = Principal(f"{self.role}-supervisor", supervisor_policy(self.bucket, self.role))
            self.supervisor_key = self._key_for(self.supervisor_role)
        template = {"Resources": {}, "Outputs": {key: {"Value": value} for key, value in outputs.items()}}
        template["Parameters"] = {"SecretPrefix": {"Type": "String", "Default": "orchestrator/"}}
        stacks = self.client("cloudformation")
        stacks.create_stack(StackName="orchestrator", TemplateBody=json.dumps(template))
        self._cleanup.callback(stacks.delete_stack, StackName="orchestrator")
        policies = stack_policies(self.bucket, self.role, self.region, data_buckets)
        self.submitter.statements, self.execution_role.statements = policies

    def as_in_studio(self):
        """Give each side only AmazonSageMakerFullAccess, and make `bucket` one whose name that policy covers."""
        self._make_role()
        self.bucket = f"sagemaker-{self.bucket}"
        self.s3.create_bucket(Bucket=self.bucket)
        self.submitter.statements, self.execution_role.statements = [*SAGEMAKER_FULL_ACCESS], [*SAGEMAKER_FULL_ACCESS]

    def denied(self):
        """Return the actions that were refused to either side."""
        return {action for action, _ in self.submitter.denied + self.execution_role.denied}

    def client(self, service, region=None, key="testing"):
        """Return a boto3 client with the administrator's key, unless another is given."""
        url = self.server.url if service in ("sagemaker", "logs") else moto_url()
        keys = {"aws_access_key_id": key, "aws_secret_access_key": "testing"}
        return _session().client(service, region or self.region, endpoint_url=url, **keys)

    def orchestrator(self, *arguments, **options):
        """Run the command line to its end."""
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, **options}
        return subprocess.run(command, env=os.environ | self.env, **options)

    def add_job(self, name, nodes=1, **fields):
        """Add a job that another tool made, and that runs nothing."""
        request = {
            "TrainingJobName": name,
            "AlgorithmSpecification": {"TrainingImage": self.image, "TrainingInputMode": "File"},
            "RoleArn": self.role,
            "OutputDataConfig": {"S3OutputPath": f"s3://{self.bucket}/results"},
            "ResourceConfig": {"InstanceType": "ml.m5.2xlarge", "InstanceCount": nodes, "VolumeSizeInGB": 30},
        }
        runs_jobs, self.runs_jobs = self.runs_jobs, False
        self.training.CreateTrainingJob(request | fields)
        self.runs_jobs = runs_jobs
        return self.jobs[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for runner in self.runners.values():
            runner.abandoned.set()
            runner.join()
        self.server.close()
        self._cleanup.close()

    def _key_for(self, principal):
        key = uuid.uuid4().hex
        PRINCIPALS[key] = principal
        self._cleanup.callback(PRINCIPALS.pop, key)
        return key

    def _make_role(self):
        trust = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "sagemaker.amazonaws.com"}}
        iam, name = self.client("iam"), self.role.rpartition("/")[2]
        iam.create_role(RoleName=name, AssumeRolePolicyDocument=json.dumps({"Statement": [trust]}))
        self._cleanup.callback(iam.delete_role, RoleName=name)

    def _run(self, job):
        if self.runs_jobs:
            self.runners[job.name] = Runner(job, self)
            self.runners[job.name].start()

    def _push_image(self):
        ecr = self.client("ecr")
        uri = ecr.create_repository(repositoryName=self.bucket)["repository"]["repositoryUri"]
        manifest = {"schemaVersion": 2, "mediaType": "application/vnd.docker.distribution.manifest.v2+json"}
        ecr.put_image(repositoryName=self.bucket, imageTag="1", imageManifest=json.dumps({**manifest, "layers": []}))
        return f"{uri}:1"


@cache
def _session():
    return boto3.Session("testing", "testing")
