"""Matching of checkpoint files against the `resume.from` glob."""

from fnmatch import fnmatchcase


def candidate_of(name: str, pattern: str) -> str | None:
    """Return the outermost folder of `name`, or else the file itself, that matches the glob. None if none does."""
    parts, wanted = name.split("/"), [part for part in pattern.split("/") if part not in ("", ".")]
    return next(
        ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1) if _matches(parts[:depth], wanted)), None
    )


def _matches(parts: list[str], wanted: list[str]) -> bool:
    if not wanted or not parts:
        return not wanted and not parts
    if wanted[0] == "**":
        return _matches(parts, wanted[1:]) or _matches(parts[1:], wanted)
    return fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
