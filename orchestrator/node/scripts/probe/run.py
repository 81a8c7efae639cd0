"""`python run.py script.py ARGS` runs the script just as `python script.py ARGS` would, under the probe."""

import os
import sys

_modules_before = set(sys.modules)
sys.path.append(os.path.dirname(os.path.abspath(__file__)))  # under -I or -P, it is not there
_probe = __import__("_orchestrator_probe.script")
sys.path.pop()
_probe.script.run_as_main(_modules_before)
