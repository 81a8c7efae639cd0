"""Keys that only a node can honour, in real local jobs whose ranks need no torch."""

import json

from orchestrator import load_job, submit
from tests.support.command import write_job
from tests.support.interruptions import TORCHLESS


def printed_by_node(folder, script, **keys):
    run = submit(load_job(write_job(folder, script, **keys)), on="local")
    assert run.wait().state == "completed", [line.text for line in run.logs()]
    return [(line.node, json.loads(line.text.partition("SAID ")[2])) for line in run.logs() if "SAID " in line.text]


def test_variables_are_filled_from_the_nodes_own_in_every_step(tmp_path):
    script = """
        import json, os, shutil
        names = ("CACHE", "INNER", "TYPED")
        print("SAID", json.dumps([os.environ["PATH"].split(":")[0], bool(shutil.which("ls")), *map(os.getenv, names)]))
    """
    env = {
        **TORCHLESS,
        "PATH": "/opt/tools/bin:${env.PATH}",
        "CACHE": "${env.SM_CURRENT_HOST}/${env.ORCHESTRATOR_ATTEMPT}${env.PLAIN}${env.NOT_SET}",
        "INNER": "${env.CACHE} $$ $${env.PLAIN} $PLAIN",
        "PLAIN": "${x}",
        "TYPED": "$$ $x",
    }
    seen = ["/opt/tools/bin", True, "algo-1/0${x}", "algo-1/0${x} $$ $${env.PLAIN} $PLAIN", "$$ $x"]
    assert printed_by_node(tmp_path, script, env=env, prepare="train.py", finalize="train.py") == [("algo-1", seen)] * 3


def test_only_the_chosen_instance_group_trains_together(tmp_path):
    script = """
        import json, os
        print("SAID", json.dumps([json.loads(os.environ["SM_HOSTS"]), os.environ["SM_CURRENT_INSTANCE_TYPE"]]))
    """
    groups = [
        {"InstanceGroupName": "loaders", "InstanceType": "ml.c5.xlarge", "InstanceCount": 1},
        {"InstanceGroupName": "trainers", "InstanceType": "ml.g5.xlarge", "InstanceCount": 2},
    ]
    chosen = {"sagemaker_distribution_instance_groups": ["trainers"]}
    raw = {"ResourceConfig": {"InstanceGroups": groups}}
    trainers = [["algo-2", "algo-3"], "ml.g5.xlarge"]
    printed = dict(printed_by_node(tmp_path, script, env=TORCHLESS, hyperparameters=chosen, sagemaker=raw))
    assert printed == {"algo-1": [["algo-1"], "ml.c5.xlarge"], "algo-2": trainers, "algo-3": trainers}
