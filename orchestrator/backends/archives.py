"""Safe unpacking of a job's results, which may hold any names and links, into one folder."""

import errno
import gzip
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

# What a single name can cause: it clashes with another, or this file system cannot spell it.
_BAD_NAME = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)


class Unpacked:
    """Writes files below `root`, and lists in `skipped` those that lead outside it, clash or are not files."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._links: dict[str, str] = {}
        self.files = 0
        self.skipped: list[str] = []

    def add_archive(self, stream: io.BufferedReader) -> None:
        # tarfile's own decompression would not check the CRC.
        plain = gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
        with tarfile.open(fileobj=plain, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header in memory
                with self._skipping(member.name):
                    self._add_member(archive, member)
        while plain.read(1 << 20):
            pass

    def add_file(self, name: str, stream: IO[bytes], executable: bool = False) -> None:
        with self._skipping(name):
            path = self._free_path(name)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666)
            with open(descriptor, "wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)
            self.files += 1

    def add_link(self, name: str, target: str) -> None:
        self._links[name] = target

    def make_links(self) -> None:
        """Make the links, last so that nothing is written through one, and keep those that lead to something inside."""
        made = {}
        for name, target in self._links.items():
            with self._skipping(name):
                path = self._free_path(name)
                path.symlink_to(target)
                made[name] = path
        for name in [name for name, path in made.items() if not self._stays_inside(path)]:
            made[name].unlink(missing_ok=True)
            self.skipped.append(name)

    def _add_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if member.isdir():
            self._path(member.name).mkdir(parents=True, exist_ok=True)
        elif member.issym():
            self.add_link(member.name, member.linkname)
        elif member.islnk() and (original := self._path(member.linkname)).is_file():
            with original.open("rb") as contents:
                self.add_file(member.name, contents, bool(member.mode & 0o100))
        elif member.isfile() and (stream := archive.extractfile(member)):
            self.add_file(member.name, stream, bool(member.mode & 0o100))
        else:
            self.skipped.append(member.name)

    def _path(self, name: str) -> Path:
        path = self._root / name.lstrip("/")
        if ".." in Path(name).parts or Path(os.path.realpath(path.parent)) != path.parent:
            raise ValueError("the name leads upwards or through a link")
        return path

    def _free_path(self, name: str) -> Path:
        path = self._path(name)
        if path.is_dir() and not path.is_symlink():
            raise ValueError("a folder has this name")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    def _stays_inside(self, link: Path) -> bool:
        """Return whether the target exists below the root, both as it is spelled and through any other links."""
        target = os.readlink(link)
        readings = (os.path.normpath(link.parent / target), os.path.realpath(link))
        return all(Path(path).is_relative_to(self._root) for path in readings) and os.path.exists(link)

    @contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError):
            self.skipped.append(name)
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            self.skipped.append(name)


@contextmanager
def unpacking(folder: Path) -> Iterator[Unpacked]:
    """Unpack into a hidden folder, and on success move its files into `folder`, which a failure leaves as it was."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-partial-", dir=folder.parent) as hidden:
        root = Path(hidden).resolve()
        unpacked = Unpacked(root)
        yield unpacked
        unpacked.make_links()
        folder.mkdir(exist_ok=True)
        _move_into(root, folder)


def _move_into(source: Path, folder: Path) -> None:
    for entry in source.iterdir():
        target = folder / entry.name
        if target.is_symlink():
            target.unlink()
        if target.is_dir() and entry.is_dir() and not entry.is_symlink():
            _move_into(entry, target)
        else:
            entry.replace(target)
