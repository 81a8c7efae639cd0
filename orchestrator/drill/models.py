"""Compares the models of two runs."""

import filecmp
import zipfile
from pathlib import Path

from orchestrator.backends.machine.files import files_below


def differing_files(one: Path, other: Path) -> list[str]:
    """Return the names that only one folder has, or whose contents differ."""
    names = {name for folder in (one, other) for name, path in files_below(folder) if path.is_file()}
    return sorted(name for name in names if not _is_same(one / name, other / name))


def _is_same(one: Path, other: Path) -> bool:
    if not (one.is_file() and other.is_file()):
        return False
    if filecmp.cmp(one, other, shallow=False):
        return True
    try:
        return _checksums(one) == _checksums(other)
    except zipfile.BadZipFile:
        return False


def _checksums(path: Path) -> list[tuple[int, int]]:
    """Return the size and CRC of a zip's members. For `torch.save` only tensors count, as pickles of equals differ."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        members = [member for member in members if "/data/" in member.filename]
    return [(member.file_size, member.CRC) for member in members]
