"""Finds the programs that a job runs, and the torch that they would import."""

import contextlib
import importlib.util
import os
import pkgutil
import re
import shutil
from pathlib import Path

from orchestrator.diagnosis.causes import USE_UNIX_LINE_ENDINGS
from orchestrator.node.failure import failure

# The CR ends up in the name of the interpreter, or in an option of a shell. Other programs may tolerate it.
_CRLF_SHEBANG = re.compile(rb"#![ \t]*(?:\S+|\S*/env[ \t]+[^-\s].*|\S*/(?:ba|da|k|z)?sh[ \t].*)\r\n")


def find_program(name: str, folder: Path, environment: dict[str, str]) -> str | None:
    """Find a program on the PATH, or else in the job's folder."""
    on_path = None if os.sep in name else shutil.which(name, path=environment.get("PATH"))
    return on_path or (str(folder / name) if (folder / name).is_file() else None)


def check_shebang(program: str, name: str, host: str) -> None:
    """Raise JobFailure for a script whose #! line ends in CRLF, as the system's own error for that is misleading."""
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if _CRLF_SHEBANG.fullmatch(file.readline(256)):
            what = f"{name} cannot start, as its #! line has Windows line endings"
            raise failure("launch-failed", host, what, USE_UNIX_LINE_ENDINGS)


def torch_version() -> str:
    """Return torch's version without importing it, or an empty string if there is no torch."""
    importlib.invalidate_caches()
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return ""
    try:
        lines = Path(spec.origin).with_name("version.py").read_text().splitlines()
    except OSError:
        lines = []
    return next((line.partition("=")[2].strip(" '\"") for line in lines if line.startswith("__version__")), "unknown")


def place_script(name: str, folder: Path) -> Path:
    """Copy one of the standalone files of `node/scripts`, which may be inside a zipapp."""
    path = folder / name
    path.write_bytes(pkgutil.get_data("orchestrator.node.scripts", name) or b"")
    return path
