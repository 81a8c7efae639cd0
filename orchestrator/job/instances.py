"""The GPUs, NVMe disks and EFA support of each instance type, from EC2's published specifications."""

import re

# By family and size: GPUs, and gigabytes of NVMe disk. Types that are not listed have neither.
_G5_SIZES = {"xlarge": (1, 250), "2xlarge": (1, 450), "4xlarge": (1, 600), "8xlarge": (1, 900)}
_G5_LARGE = {"12xlarge": (4, 3800), "16xlarge": (1, 1900), "24xlarge": (4, 3800), "48xlarge": (8, 7600)}
# fmt: off
_FAMILIES: dict[str, dict[str, tuple[int, int]]] = {
    "g4dn": {"xlarge": (1, 125), "2xlarge": (1, 225), "4xlarge": (1, 225), "8xlarge": (1, 900),
             "12xlarge": (4, 900), "16xlarge": (1, 900)},
    "g5": _G5_SIZES | _G5_LARGE,
    "g6": _G5_SIZES | {"12xlarge": (4, 3760), "16xlarge": (1, 1880), "24xlarge": (4, 3760), "48xlarge": (8, 7520)},
    "g6e": _G5_SIZES | _G5_LARGE,
    "g7": {"2xlarge": (1, 440), "4xlarge": (1, 875), "8xlarge": (1, 930), "12xlarge": (2, 1900),
           "24xlarge": (4, 3800), "48xlarge": (8, 7600)},
    "g7e": {"2xlarge": (1, 1900), "4xlarge": (1, 1900), "8xlarge": (1, 1900), "12xlarge": (2, 3800),
            "24xlarge": (4, 7600), "48xlarge": (8, 15200)},
    "p2": {"xlarge": (1, 0), "8xlarge": (8, 0), "16xlarge": (16, 0)},
    "p3": {"2xlarge": (1, 0), "8xlarge": (4, 0), "16xlarge": (8, 0)},
    "p3dn": {"24xlarge": (8, 1800)},
    "p4d": {"24xlarge": (8, 8000)},
    "p4de": {"24xlarge": (8, 8000)},
    "p5": {"4xlarge": (1, 3800), "48xlarge": (8, 30400)},
    "p5e": {"48xlarge": (8, 30400)},
    "p5en": {"48xlarge": (8, 30400)},
    "p6-b200": {"48xlarge": (8, 30400)},
    "p6-b300": {"48xlarge": (8, 30400)},
    "r5d": {"large": (0, 75), "xlarge": (0, 150), "2xlarge": (0, 300), "4xlarge": (0, 600), "8xlarge": (0, 1200),
            "12xlarge": (0, 1800), "16xlarge": (0, 2400), "24xlarge": (0, 3600)},
    "trn1": {"2xlarge": (0, 474), "32xlarge": (0, 7600)},
    "trn1n": {"32xlarge": (0, 7600)},
    "trn2": {"48xlarge": (0, 7600)},
}
# fmt: on
_EFA = re.compile(r"ml\.((g[4-9]|trn)\w*\.(8|[1-9][0-9])xlarge|(p3dn|p[4-9]).*)")


def has_gpus(instance: str) -> bool:
    """Return whether a type has GPUs. The family's letter decides, so this holds for types newer than the table."""
    return bool(re.match(r"ml\.[gp][0-9]", instance))


def gpu_count(instance: str) -> int | None:
    """Return a type's number of GPUs, or None for a GPU type that the table lacks."""
    return _gpus_and_disk(instance)[0] or (None if has_gpus(instance) else 0)


def nvme_gigabytes(instance: str) -> int:
    """Return the size of a type's NVMe disk, or 0 if its disk is an EBS volume or is not known."""
    return _gpus_and_disk(instance)[1]


def has_efa(instance: str) -> bool:
    """Return whether an accelerated type can have an Elastic Fabric Adapter."""
    return bool(_EFA.fullmatch(instance))


def _gpus_and_disk(instance: str) -> tuple[int, int]:
    family, _, size = instance.removeprefix("ml.").partition(".")
    return _FAMILIES.get(family, {}).get(size, (0, 0))
