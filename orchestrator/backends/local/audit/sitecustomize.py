"""Records the first file of another node's tree that this process opens. Any version of Python can parse it."""

import os
import sys


def _watch(root: str) -> None:
    trees = tuple(os.path.join(spelling(os.path.dirname(root)), "") for spelling in (str, os.path.realpath))
    own, noted = os.path.basename(root), False

    def hook(event: str, arguments: "tuple[str, ...]") -> None:
        nonlocal noted
        if event != "open" or noted or isinstance(arguments[0], int):
            return
        path = os.fsdecode(arguments[0])
        name = next((path[len(tree) :] for tree in trees if path.startswith(tree)), "")
        if name.startswith("algo-") and name.partition("/")[0] != own and os.path.isfile(path):
            noted = True
            try:
                os.symlink(name, os.path.join(trees[0], "opened-by-" + own))  # atomic, and fails if one exists
            except OSError:
                return

    sys.addaudithook(hook)


if __name__ == "sitecustomize":
    if hasattr(sys, "addaudithook") and "ORCHESTRATOR_ROOT" in os.environ:
        _watch(os.environ["ORCHESTRATOR_ROOT"])
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the user's own
    except ImportError as error:
        sys.modules["sitecustomize"] = _this_module
        if error.name != "sitecustomize":
            raise
