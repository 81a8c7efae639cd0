"""SageMaker's training API."""

import re
import threading
import time

from botocore.exceptions import ClientError

from tests.support.aws.cloudwatch import GROUP
from tests.support.aws.rules import ECR_IMAGE, check_request, invalid
from tests.support.aws.server import Refusal, page_of

ENDINGS = {"Completed": "Completed", "Failed": "Failed", "Stopped": "Stopped"}
ENDINGS |= {"MaxRuntimeExceeded": "Stopped", "MaxWaitTimeExceeded": "Stopped"}


def split(uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


class TrainingJob:
    """One job's state. A test moves a job that runs nothing through its phases with `enter`."""

    def __init__(self, request, region, on_end=lambda job: None):
        self.on_end = on_end
        self.request = request
        self.name = request["TrainingJobName"]
        self.arn = f"arn:aws:sagemaker:{region}:123456789012:training-job/{self.name.lower()}"
        self.results = f"{request['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{self.name}/output"
        self.stop_asked = threading.Event()
        self.interruption_asked = threading.Event()
        self.gives_notice = True
        self.has_broken_down = False
        self._retries = request.get("RetryStrategy", {}).get("MaximumRetryAttempts", 0)
        resources = dict(request["ResourceConfig"])
        first = resources.get("InstancePreferences", [{}])[0]
        self.groups = resources.get("InstanceGroups") or [
            {"InstanceGroupName": "homogeneousCluster", "InstanceCount": 1, **resources, **first}
        ]
        self.choices = [{"InstanceCount": 1, **resources, **one} for one in resources.get("InstancePreferences", ())]
        if first:
            resources["SelectedInstanceType"] = first["InstanceType"]
            resources["SelectedInstanceCount"] = self.groups[0]["InstanceCount"]
        self.state = {key: value for key, value in request.items() if key != "Tags"}
        self.state |= {"TrainingJobArn": self.arn, "ResourceConfig": resources, "CreationTime": time.time()}
        self.state |= {"TrainingJobStatus": "InProgress", "SecondaryStatusTransitions": []}
        self.enter("Starting", "Preparing the instances for training")

    @property
    def status(self):
        return self.state["TrainingJobStatus"]

    def enter(self, phase, message="", **fields):
        now = time.time()
        steps = [{"EndTime": now, **step} for step in self.state["SecondaryStatusTransitions"]]
        steps.append({"Status": phase, "StartTime": now, "StatusMessage": message})
        state = self.state | {"SecondaryStatus": phase, "SecondaryStatusTransitions": steps, "LastModifiedTime": now}
        if phase == "Downloading":
            state.setdefault("TrainingStartTime", now)
        if phase in ENDINGS:
            seconds = max(1, round(now - state.get("TrainingStartTime", now)))
            billed = max(1, seconds // 3) if state.get("EnableManagedSpotTraining") else seconds
            state |= {"TrainingJobStatus": ENDINGS[phase], "TrainingEndTime": now}
            state |= {"TrainingTimeInSeconds": seconds, "BillableTimeInSeconds": billed}
            if state["OutputDataConfig"].get("CompressionType") != "NONE":
                state["ModelArtifacts"] = {"S3ModelArtifacts": f"{self.results}/model.tar.gz"}
        self.state = state | fields
        if phase in ENDINGS:
            self.on_end(self)
        is_ours = phase != "Failed" or fields.get("FailureReason", "").startswith("AlgorithmError")
        if phase in ENDINGS and is_ours and state["ResourceConfig"].get("KeepAlivePeriodInSeconds"):
            self.state |= {"WarmPoolStatus": {"Status": "Available"}}

    @property
    def pool(self):
        return self.state.get("WarmPoolStatus", {}).get("Status")

    def interrupt(self, notice=True):
        """Inject a spot interruption: the disks are lost, and new containers get only what had reached S3."""
        self.gives_notice, self.has_broken_down = notice, False
        self.interruption_asked.set()

    def lack_capacity(self):
        self.enter("Failed", FailureReason="CapacityError: Unable to provision requested ML compute capacity.")

    def break_down(self):
        """Inject an InternalServerError: the nodes are lost as in an interruption, without notice."""
        self.gives_notice, self.has_broken_down = False, True
        self.interruption_asked.set()

    def lose_instances(self):
        """Return whether the job gets new nodes. A retry has no phase of its own: the job is only Starting again."""
        self.interruption_asked.clear()
        if not self.has_broken_down:
            self.enter("Interrupted", "Spot instances interrupted")
        elif self._retries:
            self._retries -= 1
        else:
            self.enter("Failed", FailureReason="InternalServerError: We encountered an internal error.")
        return self.status != "Failed"


class TrainingApi:
    """SageMaker's operations on training jobs, with its checks of requests, permissions and quotas."""

    def __init__(self, s3, role, catalog, region, on_create):
        self.jobs = {}
        self.plans = {}  # training plans, by name
        self.page_jobs = 100
        self.on_end = lambda job: None  # where EventBridge would be told
        self._s3, self._catalog, self._region, self._on_create = s3, catalog, region, on_create
        self._role = role
        self._lock = threading.Lock()

    def CreateTrainingJob(self, request):
        check_request(request, self._region)
        job = TrainingJob(request, self._region, lambda job: self.on_end(job))
        for channel in request.get("InputDataConfig", []):
            if source := channel["DataSource"].get("S3DataSource"):
                self._check_source(source["S3Uri"])
        self._use_role(job)
        with self._lock:
            self._check_quota(job)
            if job.name in self.jobs:
                raise Refusal("ResourceInUse", "Training job names must be unique within an AWS account and region")
            self._reuse_pool(job)
            self.jobs[job.name] = job
        self._on_create(job)
        return {"TrainingJobArn": job.arn}

    def DescribeTrainingJob(self, query):
        job = self._job(query)
        state = job.state
        if job.pool == "Available" and not state["ResourceConfig"]["KeepAlivePeriodInSeconds"]:
            job.state = state | {"WarmPoolStatus": {"Status": "Terminated"}}  # a release is not seen at once
        return state

    def DescribeTrainingPlan(self, query):
        if (name := query["TrainingPlanName"]) not in self.plans:
            raise Refusal("ResourceNotFound", f"Training plan {name} does not exist")
        arn = f"arn:aws:sagemaker:{self._region}:123456789012:training-plan/{name}"
        return {"TrainingPlanArn": arn, "TrainingPlanName": name, "Status": "Active", **self.plans[name]}

    def UpdateTrainingJob(self, query):
        job = self._job(query)
        job.state = job.state | {"ResourceConfig": job.state["ResourceConfig"] | query["ResourceConfig"]}
        return {"TrainingJobArn": job.arn}

    def StopTrainingJob(self, query):
        job = self._job(query)
        if job.status != "InProgress":
            raise invalid(f"The request was rejected because the training job is in status {job.status}.")
        job.enter("Stopping", "Stopping the training job", TrainingJobStatus="Stopping")
        job.stop_asked.set()
        return {}

    def ListTrainingJobs(self, query):
        if query.get("MaxResults", 10) > 100:
            raise invalid("Value at 'maxResults' failed to satisfy constraint")
        jobs = list(self.jobs.values())[:: -1 if query.get("SortOrder") == "Descending" else 1]
        jobs = [job for job in jobs if job.state["LastModifiedTime"] > query.get("LastModifiedTimeAfter", 0)]
        jobs = [job for job in jobs if job.state["CreationTime"] > query.get("CreationTimeAfter", 0)]
        jobs = [job for job in jobs if query.get("NameContains", "") in job.name]
        page, more = page_of(jobs, {"MaxResults": 10, **query}, self.page_jobs)
        fields = ("TrainingJobName", "TrainingJobArn", "CreationTime", "TrainingEndTime", "LastModifiedTime")
        fields += ("TrainingJobStatus", "SecondaryStatus")
        kept = [job for job in page if query.get("StatusEquals", job.status) == job.status]
        kept = [job for job in kept if query.get("WarmPoolStatusEquals", job.pool) == job.pool]
        summaries = [{key: job.state[key] for key in fields if key in job.state} for job in kept]
        return {"TrainingJobSummaries": summaries, **more}

    def Search(self, query):
        """Only `In` filters on the name, joined by Or. The newest job is never found, as the index lags."""
        filters = query["SearchExpression"]["Filters"]
        if len(filters) > 20 or any(len(one["Value"]) > 1024 for one in filters):
            raise invalid("Value at 'searchExpression' failed to satisfy constraint")
        assert {(one["Name"], one["Operator"]) for one in filters} == {("TrainingJobName", "In")}
        names = {name for one in filters for name in one["Value"].split(",")}
        page, more = page_of([job for job in list(self.jobs.values())[:-1] if job.name in names], query, 100)
        return {"Results": [{"TrainingJob": job.state} for job in page], **more}

    def DeleteTrainingJob(self, query):
        if (job := self._job(query)).status not in ENDINGS.values() or job.pool == "Available":
            raise Refusal("ResourceInUse", f"The training job is {job.status}, or has a warm pool.")
        del self.jobs[job.name]
        return {}

    def _job(self, query):
        if query["TrainingJobName"] not in self.jobs:
            raise invalid("Requested resource not found.")
        return self.jobs[query["TrainingJobName"]]

    def _reuse_pool(self, job):
        def shape(one):
            return one.request["RoleArn"], [(group["InstanceType"], group["InstanceCount"]) for group in one.groups]

        if idle := [other for other in self.jobs.values() if other.pool == "Available" and shape(other) == shape(job)]:
            idle[0].state = idle[0].state | {"WarmPoolStatus": {"Status": "Reused", "ReusedByJob": job.name}}

    def _use_role(self, job):
        """Require the rights that SageMaker uses as the role, to pull the image, ship logs and join the VPC."""
        stream = f"arn:aws:logs:{self._region}:123456789012:log-group:{GROUP}:log-stream:{job.name}/algo-1"
        needs = {"*": "ecr:GetAuthorizationToken cloudwatch:PutMetricData"}
        needs[stream] = "logs:CreateLogGroup logs:CreateLogStream logs:DescribeLogStreams logs:PutLogEvents"
        if image := re.match(ECR_IMAGE, job.request["AlgorithmSpecification"].get("TrainingImage", "")):
            repository = image.expand(r"arn:aws:ecr:\2:\1:repository/\3")
            needs[repository] = "ecr:BatchCheckLayerAvailability ecr:BatchGetImage ecr:GetDownloadUrlForLayer"
        if "VpcConfig" in job.request:
            needs["*"] += " ec2:DescribeVpcs ec2:DescribeSubnets ec2:DescribeSecurityGroups ec2:DescribeDhcpOptions"
            needs["*"] += " ec2:DescribeNetworkInterfaces"
            needs[f"arn:aws:ec2:{self._region}:123456789012:network-interface/eni-1"] = " ".join(
                f"ec2:{verb}NetworkInterface{part}" for verb in ("Create", "Delete") for part in ("", "Permission")
            )
        try:
            for resource, actions in needs.items():
                for action in actions.split():
                    self._role.require(action, resource)
        except Refusal as refusal:
            raise invalid(refusal.message) from None

    def _check_source(self, uri):
        bucket, prefix = split(uri)
        try:
            found = self._s3.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)["KeyCount"]
        except ClientError:
            found = 0
        if not found:
            raise invalid(
                f'No S3 objects found under S3 URL "{uri}" given in input data source. Check that the role '
                f'"{self._role.arn}" has "s3:ListBucket" permissions on bucket "{bucket}".'
            )

    def _check_quota(self, job):
        running = [other for other in self.jobs.values() if other.status in ("InProgress", "Stopping")]
        kind = "spot training" if job.request.get("EnableManagedSpotTraining") else "training"
        for group in job.choices or job.groups:  # any one type of a list is enough to refuse it
            name = f"{group['InstanceType']} for {kind} job usage"
            alike = [one for other in running for one in other.groups if one["InstanceType"] == group["InstanceType"]]
            used, limit = sum(one["InstanceCount"] for one in alike), self._catalog.quota(name)
            if used + group["InstanceCount"] > limit:
                raise Refusal(
                    "ResourceLimitExceeded",
                    f"The account-level service limit '{name}' is {limit} Instances, with current utilization of "
                    f"{used} Instances and a request delta of {group['InstanceCount']} Instances.",
                )
