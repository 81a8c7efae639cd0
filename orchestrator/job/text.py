"""Decoding of small text files, in the encodings that editors and shells save."""

import json
from pathlib import Path


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 (which PowerShell's `>` writes) or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_lines(path: Path) -> list[str]:
    """Return a file's lines, with U+FFFD in place of bytes that cannot be decoded."""
    return decode(path.read_bytes(), errors="replace").splitlines()
