"""Repeats on the other nodes what a script deletes on one, as a shared disk would. No I/O."""

from collections.abc import Collection

from orchestrator.node.checkpoints.filenames import is_within, step_of
from orchestrator.node.checkpoints.listing import Listing, Listings


class Pruner:
    """Notices deletes in the nodes' listings, and works out what the other nodes must delete too.

    Of the files that another node has written itself, only the remains of numbered checkpoints are deleted.
    """

    def __init__(self, pattern: str | None) -> None:
        self._pattern = pattern
        self._before: dict[str, Listing] = {}
        self._files: dict[str, tuple[int, int]] = {}  # each deleted file's time of writing, and the commit before that
        self._folders: dict[str, int] = {}

    def begin(self, listings: Listings) -> None:
        """Start afresh from these listings. What is missing from them was not deleted by the script."""
        self._before, self._files, self._folders = dict(listings), {}, {}

    def observe(self, listings: Listings, commit: int) -> None:
        """Record what has been deleted since each node's last listing. `commit` is the newest committed save."""
        for host, listing in listings.items():
            before, self._before[host] = self._before.get(host, Listing()), listing
            if not listing.is_complete:
                continue
            gone = before.files.keys() - listing.files.keys()
            self._files |= {name: (before.files[name].written, commit) for name in gone}
            removed = set(before.folders) - set(listing.folders)
            self._folders |= {path: commit for path in removed if step_of(f"{path}/", self._pattern)}
            # A script that uses a name again has not pruned it.
            written = [name for name, info in listing.files.items() if before.files.get(name, ())[:3] != info[:3]]
            for name in (*written, *set(listing.folders) - set(before.folders)):
                self._files.pop(name, None)
                while name:
                    self._folders.pop(name, None)
                    name = name.rpartition("/")[0]

    def due(self, before_commit: float, keeping: Collection[str]) -> dict[str, list[str]]:
        """Return, for each node, the files and folders to delete, except `keeping`. Each is returned only once."""
        folders = {path for path, commit in self._folders.items() if commit < before_commit}
        folders -= {folder for name in keeping if folders for folder in _folders_above(name)}
        files = {n: written for n, (written, commit) in self._files.items() if commit < before_commit}
        files = {name: written for name, written in files.items() if name not in keeping}
        self._folders = {path: commit for path, commit in self._folders.items() if path not in folders}
        self._files = {name: deletion for name, deletion in self._files.items() if name not in files}
        due = {
            host: [
                *(n for n, info in listing.files.items() if is_within(n, folders) or files.get(n) == info.written),
                *sorted((path for path in listing.folders if is_within(path, folders)), reverse=True),
            ]
            for host, listing in self._before.items()
            if folders or files
        }
        return {host: names for host, names in due.items() if names}


def _folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
