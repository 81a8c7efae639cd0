"""The package of the supervisor function, and whether the one in the stack is as new as this client."""

import hashlib
import io
import re
import zipfile
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import botocore

CODE_PREFIX = "orchestrator/supervisor"  # neither the execution role nor the submitter policy may write here

_PACKAGE = Path(__file__).parents[1]
_OWN_PARTS = ("aws", "backends", "contract", "job/__init__.py", "job/request", "runs")
# Lambda's own boto3 lags by an unknown time, and an old one refuses newer fields of a request and conditional writes.
# So the function gets the one that checked the request. All of these are pure Python.
_LIBRARIES = ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "tenacity", "urllib3")
_SERVICES = ("logs", "s3", "sagemaker", "secretsmanager", "sns", "ssm", "sts")


def build_package() -> bytes:
    """Return the function's zip file. It has no dates, so the same code gives the same bytes."""
    files = {"orchestrator/__init__.py": b"", **_own_files()}
    for library in _LIBRARIES:
        spec = find_spec(library)
        assert spec and spec.origin
        root = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        for path in root.rglob("*") if root.is_dir() else [root]:
            if _is_needed(name := path.relative_to(root.parent)) and path.is_file():
                files[name.as_posix()] = path.read_bytes()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file in sorted(files):
            entry = zipfile.ZipInfo(file)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # Lambda's user must be able to read it
            archive.writestr(entry, files[file], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def package_version() -> str:
    """Return the release, botocore's, and a hash of our code, as in `0.1.0_1.45.11_9f3a61c2d0b4`."""
    digest = hashlib.sha256(repr(sorted(_own_files().items())).encode()).hexdigest()[:12]
    release = re.sub(r"[^A-Za-z0-9.]", ".", metadata.version("sagemaker-orchestrator"))
    return f"{release}_{botocore.__version__}_{digest}"


def why_outdated(deployed: str, *, check_botocore: bool) -> str | None:
    """Return how the deployed version is behind this client's, or None if it is not."""
    (release, library, digest), (own_release, own_library, own_digest) = (
        [*version.split("_"), "", ""][:3] for version in (deployed, package_version())
    )
    if is_newer(deployed):
        return None
    if digest != own_digest:
        same = "other code of the same release" if release == own_release else f"release {release}"
        return f"the supervisor is older than this client ({own_release}): it was deployed from {same}"
    if check_botocore and _numbers(library) < _numbers(own_library):
        return f"the supervisor is older than this client: its botocore is {library}, and may lack a newer field"
    return None


def is_newer(deployed: str) -> bool:
    """Return whether a later release than this one deployed the function."""
    return _numbers(deployed.partition("_")[0]) > _numbers(package_version().partition("_")[0])


def _own_files() -> dict[str, bytes]:
    parts = (_PACKAGE / part for part in _OWN_PARTS)
    paths = (path for part in parts for path in (part.rglob("*.py") if part.is_dir() else [part]))
    return {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


def _is_needed(name: Path) -> bool:
    is_model = name.parts[1:2] == ("data",) and len(name.parts) > 3
    return "__pycache__" not in name.parts and (not is_model or name.parts[2] in _SERVICES)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]
