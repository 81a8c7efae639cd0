"""Starts the probe in any Python process, and hands over to the user's own sitecustomize. Any Python can parse it."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_modules_before = set(sys.modules)
try:
    if sys.hexversion >= 0x030A0000:
        __import__("_orchestrator_probe.startup").startup.start(_modules_before)
finally:
    sys.path[:] = [entry for entry in sys.path if entry != _folder]

_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _this_module
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
