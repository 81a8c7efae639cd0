"""Pack the node agent as one zipapp, from this package's files and without importing them."""

import io
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
INSTALLER = _PACKAGE / "node" / "scripts" / "install_project.py"  # which images and local runs use too
_NODE_FOLDERS = ("contract", "diagnosis", "node")
_MAIN = b"import sys\n\nfrom orchestrator.node.entrypoint import main\n\nsys.exit(main())\n"


def build_agent() -> bytes:
    """Return the zipapp. It has no dates and no compression, so its bytes are the same wherever it is built."""
    files = {"__main__.py": _MAIN, "orchestrator/__init__.py": b""}
    for folder in _NODE_FOLDERS:
        for path in (_PACKAGE / folder).rglob("*.py"):
            files[path.relative_to(_PACKAGE.parent).as_posix()] = path.read_bytes()
    buffer = io.BytesIO()
    buffer.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(buffer, "a") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # a plain Unix file
            archive.writestr(entry, files[name])
    return buffer.getvalue()
