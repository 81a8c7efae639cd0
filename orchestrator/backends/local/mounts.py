"""Runs a command in a mount namespace in which a node's tree is at /opt/ml, and other nodes' folders are out of sight.

python -IS mounts.py ROOT TEMPORARY COMMAND..., where each folder lies beside those of the other nodes.
It calls libc, as `unshare` and `mount` can do this for an ordinary user only in their recent versions.
"""

import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _BIND, _RECURSIVE, _SLAVE = 0x1, 0x1000, 0x4000, 0x80000
_OPT, _ML = "/opt", "/opt/ml"


def main(root: str, temporary: str, *command: str) -> None:
    _unshare()
    _mount("none", "/", _RECURSIVE | _SLAVE)  # first, or what follows could reach the machine's own mounts
    scratch, own = os.path.split(root)
    for name in os.listdir(scratch):
        if name.startswith("algo-") and name != own:
            _mount("tmpfs", os.path.join(scratch, name), _READ_ONLY)
    if not os.path.isdir(_ML):
        _make_mount_point()
    _mount(root, _ML, _BIND)
    _mount(temporary, os.path.dirname(temporary), _BIND)
    if not os.path.isdir(root):
        raise OSError(f"the run's folder lies in {_ML}")
    os.chdir(_ML)
    os.execvp(command[0], command)


def _unshare() -> None:
    """Enter a new mount namespace.

    Root needs no user namespace. Anyone else keeps their ids in one, and loses its capabilities on exec.
    """
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def _make_mount_point() -> None:
    """Create /opt/ml by covering /opt with a writable folder, and mounting back what was in it."""
    os.chdir(_OPT)  # relative names go on meaning what is covered
    entries = list(os.scandir())
    _mount("tmpfs", _OPT, 0)
    os.mkdir(_ML)
    for entry in entries:
        target = os.path.join(_OPT, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry.name), target)
        else:
            (os.mkdir if entry.is_dir() else os.mknod)(target)
            _mount(entry.name, target, _BIND | _RECURSIVE)


def _mount(source: str, target: str, flags: int) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), None)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
