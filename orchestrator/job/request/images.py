"""AWS's PyTorch training images: their URIs, and what they cannot run on."""

import sys
from contextlib import redirect_stdout

from orchestrator.contract.errors import UsageError
from orchestrator.job.instances import has_gpus
from orchestrator.job.project import is_project_file
from orchestrator.job.request.build import instances_of
from orchestrator.job.spec.model import AwsImage, BuiltImage, Job

DEFAULT_PYTORCH = "2.13"

_FIRST_ON_AMAZON_LINUX = (2, 11)
_ARM = "ml.p6e-gb"
_TAGS = {True: f"{DEFAULT_PYTORCH}-cu133-amzn2023-sagemaker", False: f"{DEFAULT_PYTORCH}-cpu-amzn2023-sagemaker"}
_MAIN_REGIONS = (
    "ap-northeast-1 ap-northeast-2 ap-south-1 ap-southeast-1 ap-southeast-2 ca-central-1 eu-central-1 eu-north-1 "
    "eu-west-1 eu-west-2 eu-west-3 sa-east-1 us-east-1 us-east-2 us-west-1 us-west-2"
)
ACCOUNTS = dict.fromkeys(_MAIN_REGIONS.split(), "763104351884") | {
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-northeast-3": "364406365360",
    "ap-south-2": "772153158452",
    "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322",
    "ca-west-1": "204538143572",
    "eu-central-2": "380420809688",
    "eu-south-1": "692866216735",
    "eu-south-2": "503227376785",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}


def aws_image(job: Job, region: str) -> str:
    """Return the URI of AWS's image for a job. If any of its types has GPUs it is the GPU one, which runs on all."""
    instances = instances_of(job)
    if other := next((instance for instance in instances if instance.startswith(("ml.trn", "ml.inf"))), None):
        raise UsageError(f"AWS's PyTorch image cannot use the accelerators of {other}; set image to a Neuron image")
    version = job.image.pytorch if isinstance(job.image, AwsImage) else None
    return default_image(region, gpu=any(map(has_gpus, instances)), pytorch=version)


def has_own_image(job: Job) -> bool:
    """Return whether the user chose the image or its base, so that we cannot know what it holds."""
    return _aws_pytorch(job) is None


def is_on_amazon_linux(job: Job) -> bool:
    """Return whether the job has one of AWS's newer images, which have Python 3.12, CUDA 13 and no libGL."""
    pytorch = _aws_pytorch(job)
    return pytorch is not None and _major_minor(pytorch) >= _FIRST_ON_AMAZON_LINUX


def why_image_cannot_run(job: Job, instance: str) -> str | None:
    """Return the reason and the fix if the job has AWS's image and that does not suit the instance type."""
    if has_own_image(job):
        return None
    if instance.startswith(_ARM):
        return f"{instance} has Arm processors, and AWS's PyTorch image is for x86; set image to an arm64 image"
    if instance.startswith("ml.p2."):
        return f"{instance} has K80 GPUs, which AWS's PyTorch image no longer supports; use ml.g4dn or a newer type"
    if instance.startswith(("ml.p3.", "ml.p3dn.")) and is_on_amazon_linux(job):
        return (
            f"{instance} has V100 GPUs, which the CUDA 13 in AWS's PyTorch image no longer supports; "
            "use ml.g4dn or a newer type, or set image to one with CUDA 12"
        )
    return None


def may_bring_own_torch(job: Job, instance: str) -> bool:
    """Return whether the job may install a build of torch that still supports this type's GPUs."""
    has_pip_file = job.requirements and not is_project_file(job.requirements)
    return bool(has_pip_file or job.prepare) and not instance.startswith(_ARM)


def default_image(region: str, *, gpu: bool, pytorch: str | None = None) -> str:
    """Return an image's URI without using the network. Versions and regions not listed above need the SageMaker SDK."""
    if pytorch in (None, DEFAULT_PYTORCH) and region in ACCOUNTS:
        return f"{ACCOUNTS[region]}.dkr.ecr.{region}.amazonaws.com/pytorch:{_TAGS[gpu]}"
    return sdk_image(region, gpu=gpu, pytorch=pytorch or DEFAULT_PYTORCH)


def sdk_image(region: str, *, gpu: bool, pytorch: str) -> str:
    """Look up an image's URI in the table of the SageMaker SDK, which is optional and slow to import."""
    wanted = f"AWS's image for PyTorch {pytorch} in {region}"
    try:
        with redirect_stdout(sys.stderr):  # on import, the SDK ties its logging to stdout, which is kept for results
            from sagemaker.core import image_uris
    except ImportError:
        raise UsageError(
            f"finding {wanted} needs the SageMaker SDK; pip install 'sagemaker-orchestrator[sagemaker]', "
            "or set image to a URI"
        ) from None
    major, minor = _major_minor(pytorch)
    is_new = (major, minor) >= _FIRST_ON_AMAZON_LINUX
    framework, version = ("pytorch-amzn2023", f"{major}.{minor}") if is_new else ("pytorch", pytorch)
    instance = "ml.g5.xlarge" if gpu else "ml.m5.xlarge"
    try:
        return str(image_uris.retrieve(framework, region, version, instance_type=instance, image_scope="training"))
    except (ValueError, KeyError) as error:
        raise UsageError(f"the SageMaker SDK does not know {wanted}; upgrade it, or set image to a URI") from error


def _aws_pytorch(job: Job) -> str | None:
    """Return the PyTorch version of AWS's image that the job runs in or builds on, or None for any other image."""
    algorithm = job.sagemaker.get("AlgorithmSpecification")
    if isinstance(job.image, str) or (isinstance(algorithm, dict) and "TrainingImage" in algorithm):
        return None
    if isinstance(job.image, BuiltImage) and (job.image.dockerfile or job.image.base):
        return None
    return job.image.pytorch if isinstance(job.image, AwsImage) else DEFAULT_PYTORCH


def _major_minor(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
