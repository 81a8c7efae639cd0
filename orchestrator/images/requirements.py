"""The part of a job's source that installing its requirements needs, so that a change to its code rebuilds nothing."""

import os
from pathlib import Path

from orchestrator.job.project import is_project_file, listing_name, read_project
from orchestrator.job.request.agent import INSTALLER
from orchestrator.job.requirements import ARCHIVES, links_folder, project_path, with_includes


def requirement_files(source: Path, requirements: str) -> dict[str, Path | bytes]:
    """Return the requirements file, the files that it includes and the archives that it names, by name in the source.

    A line that installs a folder, such as `-e .`, is left out: that is code, and the node installs it.
    """
    if is_project_file(requirements):
        return _project_files(source, requirements)
    files: dict[str, Path | bytes] = {}
    for path, lines in with_includes(source / requirements).items():
        if (name := _name_within(source, path)) is None:
            continue  # pip says what is missing
        kept = [line for line in lines if not _is_folder(source, line)]
        files[name] = "".join(f"{line}\n" for line in kept).encode()
        for archive in (archive for line in kept for archive in _archives(source, path, line)):
            if archive_name := _name_within(source, archive):
                files[archive_name] = archive
    return files


def _project_files(source: Path, requirements: str) -> dict[str, Path | bytes]:
    project, folder = read_project(source / requirements), (source / requirements).parent
    files: dict[str, Path | bytes] = {listing_name(requirements): project.listing(), INSTALLER.name: INSTALLER}
    for one in project.requirements:
        for line in [*one.options, *filter(None, [one.file and f"./{one.file}"])]:
            archives = _archives(folder, source / requirements, line)
            files |= {name: archive for archive in archives if (name := _name_within(source, archive))}
    return files


def _is_folder(source: Path, line: str) -> bool:
    return (path := project_path(line)) is not None and os.path.isdir(source / path)


def _archives(source: Path, listing: Path, line: str) -> list[Path]:
    if links := links_folder(line):
        folders = [parent / links for parent in (listing.parent, source)]
        paths = [path for folder in folders if os.path.isdir(folder) for path in folder.iterdir()]
    else:
        paths = [source / name] if (name := project_path(line)) else []
    return [path for path in paths if path.name.endswith(ARCHIVES) and os.path.isfile(path)]


def _name_within(source: Path, path: Path) -> str | None:
    name = Path(os.path.relpath(path, source))
    return None if name.parts[:1] == ("..",) else name.as_posix()
