"""The recipes for frameworks, each on two local nodes and through a killed rank."""

import os
import re
import signal

import pytest

from orchestrator import load_job, submit
from orchestrator.contract.events import Event
from tests.support.jobs import REPOSITORY

pytestmark = pytest.mark.heavy

PRETRAINED = "distilbert/distilgpt2"


def through_a_kill(name, folder, **overrides):
    """Kills rank 1 after the first checkpoint, and returns the log and metrics once the results are in `folder`."""
    job = load_job(REPOSITORY / f"jobs/{name}.yaml", {f"hyperparameters.{key}": one for key, one in overrides.items()})
    run, pids = submit(job, on="local"), []
    for item in run.follow():
        if isinstance(item, Event) and item.kind == "rank" and item.data["rank"] == 1:
            pids.append(item.data["pid"])
        elif isinstance(item, Event) and item.kind == "checkpoint" and pids[0]:
            os.kill(pids[0], signal.SIGKILL)
            pids[0] = None
    report, log = run.report(), "\n".join(line.text for line in run.logs())
    status = report.status
    assert (status.state, status.attempts, status.warnings) == ("completed", 2, []), log
    assert status.history[1].checkpoint and status.history[1].loaded
    endings = re.findall(r"world_size=(\d+) weights=(\S+)", log)
    assert endings == [("2", endings[0][1])] * 2
    run.download(folder)
    return log, {name: [point.value for point in series.points] for name, series in report.metrics.items()}


@pytest.mark.thorough(brief=1)
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("hydra", "model.pt"),
        ("lightning", "last.ckpt"),
        ("accelerate", "model.safetensors"),
        ("transformers", "model.safetensors"),
    ],
)
def test_it_learns_resumes_and_leaves_a_model(tmp_path, name, model):
    _, metrics = through_a_kill(name, tmp_path)
    assert metrics["loss"][-1] < metrics["loss"][0]
    assert (tmp_path / "model" / model).stat().st_size
    assert bool(list(tmp_path.glob("tensorboard/*tfevents*"))) == (name == "transformers")


def tiny_model(folder):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=32, n_layer=2, n_head=2)).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return {"model": str(folder), "steps": 60, "save-every": 10, "lr": 0.003}


def cached_model(folder):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(PRETRAINED, "model.safetensors"):
        pytest.skip(f"tests are offline; first run `python jobs/fsdp/download.py {PRETRAINED}`")
    return {}


@pytest.mark.timeout(900)
@pytest.mark.thorough(brief=0)
@pytest.mark.parametrize("model", [tiny_model, cached_model])
def test_a_sharded_fine_tune_is_merged_into_the_weights_that_were_trained(tmp_path, model):
    from transformers import AutoModelForCausalLM

    log, metrics = through_a_kill("fsdp", tmp_path, **model(tmp_path / "pretrained"))
    assert metrics["held_out_loss"][-1] < metrics["held_out_loss"][0] - 0.1
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    weights = sum(one.detach().double().abs().sum().item() for one in merged.parameters())
    assert weights == pytest.approx(float(re.search(r"world_size=2 weights=(\S+)", log)[1]), rel=1e-10)
    assert not list(tmp_path.glob("model/**/*.distcp"))
