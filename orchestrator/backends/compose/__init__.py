"""`--on compose`: the job's real image, as the services algo-1..algo-N of a Docker Compose project.

Start with `containers.py`, which runs the nodes. `backends/machine/` does the rest.
"""

from typing import TYPE_CHECKING

from orchestrator.backends.base import Review
from orchestrator.backends.machine.backend import MachineBackend
from orchestrator.backends.machine.folder import RunFolder
from orchestrator.backends.machine.gpus import share_gpus, visible_gpus
from orchestrator.backends.machine.nodes import Nodes
from orchestrator.backends.machine.trees import hosts_of
from orchestrator.contract.errors import OrchestratorError
from orchestrator.contract.progress import Progress
from orchestrator.images.docker import DockerError, docker, last_line, local_image, require_docker
from orchestrator.job.request.submission import Submission

if TYPE_CHECKING:
    from orchestrator.job.spec.model import Job


class ComposeBackend(MachineBackend):
    """Runs each node as a container of the job's image. Imports are lazy, so that reading a run starts fast."""

    name = "compose"

    def image(self, job: "Job", *, dry_run: bool, progress: Progress) -> str:
        from orchestrator.aws.clients import Aws
        from orchestrator.images.build import build_image, local_name, recipe_for
        from orchestrator.images.registry import pull
        from orchestrator.job.request.images import aws_image
        from orchestrator.job.spec.model import BuiltImage

        if not dry_run:
            require_docker(compose=True)
        aws = Aws(job.region)
        try:
            region = aws.region
        except OrchestratorError:  # a run on this machine needs no AWS profile
            region = "us-east-1"
        if isinstance(job.image, BuiltImage):
            recipe = recipe_for(job, region)
            if not dry_run:
                build_image(recipe, aws, progress)
            return local_name(recipe)
        image = job.image if isinstance(job.image, str) else aws_image(job, region)
        if not dry_run and not local_image(image):
            pull(image, aws, progress)
        return image

    def review(self, submission: Submission) -> Review:
        review = super().review(submission)
        require_docker(compose=True)  # a resumed run has not been through `image`
        image = submission.request["AlgorithmSpecification"]["TrainingImage"]
        if not local_image(image):
            raise OrchestratorError(f"the image {image} is no longer on this machine; pull or build it again")
        if gpus := share_gpus(visible_gpus(), len(hosts_of(submission.request)), submission.plan.procs_per_node)[0]:
            _check_gpu(image, gpus[0])
        return review

    def nodes(self, folder: RunFolder) -> Nodes:
        from orchestrator.backends.compose.containers import Containers

        return Containers(folder)


def _check_gpu(image: str, gpu: str) -> None:
    try:
        docker("run", "--rm", "--network=none", f"--gpus=device={gpu}", "--entrypoint=true", image)
    except DockerError as error:
        raise OrchestratorError(
            f"Docker cannot give this machine's GPUs to a container ({last_line(error.output)}); install the "
            "NVIDIA Container Toolkit, or set CUDA_VISIBLE_DEVICES to nothing to run on CPUs"
        ) from error
