"""Runs a training job from nothing but its request and the bucket, on test hosts that each have a real /opt/ml."""

import io
import os
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from botocore.exceptions import ClientError

from orchestrator.backends.machine.sync import CheckpointSync
from tests.support.aws.cloudwatch import escaped
from tests.support.aws.endpoint import s3_endpoint
from tests.support.aws.training import split
from tests.support.hosts import Network, children_of

GRACE_SECONDS = 120
# The "image": this Python, and the settings that keep libraries offline. Nothing else of the test's own is passed on.
_IMAGE_VARIABLES = ("HOME", "LANG", "HF_HUB_OFFLINE", "YOLO_OFFLINE", "YOLO_AUTOINSTALL", "AWS_EC2_METADATA_DISABLED")


class S3Store:
    """Syncs checkpoints to S3 as the execution role. What the role may not do is left undone, and the job goes on."""

    def __init__(self, s3, uri):
        self._s3 = s3
        self._bucket, self._prefix = split(uri)

    def put(self, name, contents):
        try:
            self._s3.put_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}", Body=contents.read_bytes())
        except ClientError as error:
            raise OSError(str(error)) from error

    def delete(self, name):
        with suppress(ClientError):
            self._s3.delete_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}")


class Runner(threading.Thread):
    """Runs one job in a thread. A test injects a difference from AWS's documents by overriding a public method."""

    def __init__(self, job, account):
        super().__init__(daemon=True)
        self.job = job
        self.hosts = []
        self._metrics = {}
        self.abandoned = threading.Event()
        self._account, self._s3, self._request = account, account.role_s3, job.request
        self._checkpoints = job.request.get("CheckpointConfig", {}).get("S3Uri", "").rstrip("/")
        self._deadline = time.monotonic() + job.request.get("StoppingCondition", {}).get("MaxRuntimeInSeconds", 86400)

    def run(self):
        try:
            while self._run_containers() == "Interrupted" and self.job.lose_instances():
                time.sleep(1)  # streams are named by the second
                self.job.enter("Starting", "Preparing the instances for training")
        except BaseException:  # else a test would wait for this job until its own timeout
            self.job.enter("Failed", FailureReason=f"InternalServerError: {traceback.format_exc()[-1000:]}")

    def _run_containers(self):
        count = sum(group["InstanceCount"] for group in self.job.groups)
        with tempfile.TemporaryDirectory(prefix="stand-in-") as folder, Network(folder, count) as network:
            self.hosts = network.hosts
            self.job.enter("Downloading", "Downloading input data")
            for number, host in enumerate(self.hosts):
                self.configure(host)
                self._download(host, number)
            self.job.enter("Training", "Training image download completed. Training in progress.")
            with ExitStack() as services:
                shippers = [self._start(host, self._serve(host, services)) for host in self.hosts]
                ending, fields = self._watch()
            for host in self.hosts:
                host.signal_all(signal.SIGKILL)
            for shipper in shippers:
                shipper.join()
            if ending == "Interrupted":
                return ending
            self.job.enter("Uploading", "Uploading generated training model")
            self._archive("model", "model.tar.gz")
            self._archive("output/data", "output.tar.gz")
        self.job.enter(ending, FinalMetricDataList=list(self._metrics.values()), **fields)
        return ending

    def configure(self, host):
        names = iter(one.name for one in self.hosts)
        groups = [
            {
                "instance_group_name": group["InstanceGroupName"],
                "instance_type": group["InstanceType"],
                "hosts": [next(names) for _ in range(group["InstanceCount"])],
            }
            for group in self.job.groups
        ]
        own = next(group for group in groups if host.name in group["hosts"])
        resources = {"current_host": host.name, "hosts": sorted(one.name for one in self.hosts), "topology": None}
        resources |= {"current_instance_type": own["instance_type"], "current_group_name": own["instance_group_name"]}
        host.configure(
            "resourceconfig.json", {**resources, "instance_groups": groups, "network_interface_name": "eth0"}
        )
        host.configure("hyperparameters.json", self._request.get("HyperParameters", {}))
        channel = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", "RecordWrapperType": "None"}
        channels = self._request.get("InputDataConfig", [])
        host.configure("inputdataconfig.json", {one["ChannelName"]: channel for one in channels})
        if self._checkpoints:
            host.configure("checkpointconfig.json", {"LocalPath": "/opt/ml/checkpoints"})

    def _download(self, host, number):
        for channel in self._request.get("InputDataConfig", []):
            source = channel["DataSource"]["S3DataSource"]
            sharded = source.get("S3DataDistributionType") == "ShardedByS3Key"
            share = slice(number, None, len(self.hosts)) if sharded else slice(None)
            self._fetch(source["S3Uri"], host.root / "input/data" / channel["ChannelName"], share)
        if self._checkpoints:
            self._fetch(self._checkpoints + "/", host.root / "checkpoints")

    def _fetch(self, uri, folder, share=slice(None)):
        bucket, prefix = split(uri)
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        folder.mkdir(exist_ok=True)
        for key in [entry["Key"] for page in pages for entry in page.get("Contents", [])][share]:
            path = folder / (key[len(prefix) :].lstrip("/") or key.rpartition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(self._s3.get_object(Bucket=bucket, Key=key)["Body"], file)

    def _serve(self, host, services):
        """Start the host's checkpoint sync, or its endpoint for S3, and return the variables that lead there."""
        if self._checkpoints and self._account.syncs_checkpoints:
            store = S3Store(self._s3, self._checkpoints)
            sync = CheckpointSync(host.root / "checkpoints", store, host.folder / "uploads")
            sync.start()
            services.callback(sync.stop)
        if tensorboard := self._request.get("TensorBoardOutputConfig"):
            # AWS does not document the keys, so they are put a level deeper than one might expect.
            store = S3Store(self._s3, f"{tensorboard['S3OutputPath']}/{self.job.name}/tensorboard-output")
            (folder := host.root / tensorboard["LocalPath"].removeprefix("/opt/ml/")).mkdir(parents=True)
            sync = CheckpointSync(folder, store, host.folder / "tensorboard-uploads")
            sync.start()
            services.callback(sync.stop)
        if self._request.get("EnableNetworkIsolation"):
            return {}
        url = services.enter_context(s3_endpoint(host))
        return {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": self._account.role_key,
            "AWS_SECRET_ACCESS_KEY": "testing",
        }

    def _start(self, host, access):
        algorithm = self._request["AlgorithmSpecification"]
        overridden = "ContainerEntrypoint" in algorithm or "ContainerArguments" in algorithm
        command = algorithm.get("ContainerEntrypoint", ["orchestrator-node"])
        command = [*command, *algorithm.get("ContainerArguments", [] if overridden else ["train"])]
        settings = [f"{name}={value}" for name, value in (self.variables(host) | access).items()]
        host.start(["env", "-i", *settings, *command], stdout=subprocess.PIPE)
        shipper = threading.Thread(target=self._ship, args=(host, f"{self.job.name}/{host.name}-{int(time.time())}"))
        shipper.start()
        return shipper

    def variables(self, host):
        variables = {name: os.environ[name] for name in _IMAGE_VARIABLES if name in os.environ}
        variables |= {"PATH": f"{Path(self._account.python).parent}:/usr/local/bin:/usr/bin:/bin"}
        variables |= {"OMP_NUM_THREADS": "1"}  # all hosts share this machine's cores
        variables |= {"AWS_REGION": self._account.region, "TRAINING_JOB_NAME": self.job.name}
        return variables | {"TRAINING_JOB_ARN": self.job.arn, **self._request.get("Environment", {})}

    def _ship(self, host, stream):
        with host.process.stdout as output:
            for line in output:
                if text := line.decode(errors="replace").removesuffix("\n"):
                    self.send_line(host, stream, text)
                    self.read_metrics(text)

    def send_line(self, host, stream, text):
        self._account.logs.put(stream, escaped(text))

    def read_metrics(self, text):
        for metric in self._request["AlgorithmSpecification"].get("MetricDefinitions", ()):
            with suppress(TypeError, ValueError):  # no match, or no number
                value = float(re.search(metric["Regex"], text)[1])
                self._metrics[metric["Name"]] = {"MetricName": metric["Name"], "Value": value, "Timestamp": time.time()}

    def _watch(self):
        """Wait for the containers to end, and return the job's next phase."""
        while not self.abandoned.wait(0.2):
            if self.job.interruption_asked.is_set():
                if self.job.gives_notice:
                    self._terminate()
                return "Interrupted", {}
            if self.job.stop_asked.is_set() or time.monotonic() > self._deadline:
                self._terminate()
                return "Stopped" if self.job.stop_asked.is_set() else "MaxRuntimeExceeded", {}
            codes = [host.process.poll() for host in self.hosts]
            if failed := next((host for host, code in zip(self.hosts, codes, strict=True) if code), None):
                # How long the others get is not documented, so nothing may count on any time at all.
                failure = failed.root / "output/failure"
                text = failure.read_text(errors="replace")[:1024] if failure.exists() else ""
                reason = f"AlgorithmError: {text}, exit code: {failed.process.returncode}"
                return "Failed", {"FailureReason": reason[:1024]}
            if None not in codes:
                return "Completed", {}
        return "Stopped", {}

    def _terminate(self):
        for host in self.hosts:
            for pid in children_of(host.process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(host.process.poll() is None for host in self.hosts) and time.monotonic() < deadline:
            if self.abandoned.wait(0.2):
                return

    def files_to_archive(self, part):
        return [entry for host in self.hosts for entry in sorted((host.root / part).iterdir())]

    def _archive(self, part, name):
        if entries := self.files_to_archive(part):
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
                for entry in entries:
                    archive.add(entry, entry.name)
            bucket, key = split(f"{self.job.results}/{name}")
            self._s3.put_object(Bucket=bucket, Key=key, Body=packed.getvalue())
