"""Local runs whose agent is a few lines of the test's own, for what needs neither the real one nor torch."""

import textwrap
from dataclasses import replace

from orchestrator import Run, load_job
from orchestrator.contract.layout import AGENT_CHANNEL, AGENT_FILE
from orchestrator.contract.progress import no_progress
from orchestrator.runs.launch import Launch
from tests.support.command import write_job
from tests.support.hosts import wait_for

_PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
sys.stdout.reconfigure(line_buffering=True)
root = pathlib.Path(os.environ["ORCHESTRATOR_ROOT"])
config = json.loads((root / "input/config/resourceconfig.json").read_text())
host = config["current_host"]
"""


def scripted_launch(folder, agent, name=None, **keys):
    """`agent` finds its tree in `root`, its resourceconfig in `config` and its name in `host`."""
    launch = Launch.of(load_job(write_job(folder, "", **{"nodes": 2, **keys})), "local", name=name)
    code = (_PRELUDE + textwrap.dedent(agent)).encode()
    uri = f"s3://orchestrator-local/{launch.submission.name}/agent/"
    for channel in launch.submission.request["InputDataConfig"]:
        if channel["ChannelName"] == AGENT_CHANNEL:
            channel["DataSource"]["S3DataSource"]["S3Uri"] = uri
    launch.submission.uploads[:] = [
        replace(upload, uri=uri, files={AGENT_FILE: code}) if upload.channel == AGENT_CHANNEL else upload
        for upload in launch.submission.uploads
    ]
    return launch


def scripted_run(folder, agent, name=None, detach=False, **keys):
    launch = scripted_launch(folder, agent, name, **keys)
    launch.review()
    launch.stage(no_progress)
    return Run.of(launch.start(detach=detach))


def said(run: Run, node=None):
    return [line.text for line in run.logs(node=node)]


def wait_until_said(run, text, times=2):
    wait_for(lambda: said(run).count(text) >= times)
