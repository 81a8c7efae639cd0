import math
import re

import pytest

from orchestrator.contract.metrics import metric_value
from orchestrator.contract.variables import needs_filling, with_filled


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        ("loss=([0-9.e+-]+)", "loss=1e-3.", 0.001),
        ("loss=([0-9.e+-]+)", "loss=nan", math.nan),
        ("loss=([0-9.]+)", "norm=nan lr=NaN loss=NaN", math.nan),
        ("loss=([0-9.e+-]+)", "norm=nan loss=2", 2),
        (r"loss.*?(\d+\.\d+)", "loss is nan at 1.5", math.nan),
        (r"loss=(\S+)", "loss=-nan", math.nan),
        ("'loss': '?([0-9.]+)", "{'loss': 'nan', 'epoch': 1}", math.nan),
        ("a=([0-9]+)|b=([0-9]+)", "b=nan", math.nan),
        ("loss=([0-9.]+)", "best=-inf loss=inf", math.inf),
        ("loss=([0-9.]+)", "loss=-Inf", -math.inf),
        ("loss=([0-9.]+)", "loss=nano", None),
        ("loss=([0-9.]+)", "checking for NaN", None),
    ],
)
def test_a_pattern_for_digits_reads_nan_too(pattern, line, value):
    found = metric_value(re.compile(pattern), line)
    assert found == value or (math.isnan(found) and math.isnan(value))


@pytest.mark.parametrize(
    ("typed", "filled"),
    [
        ("${run}-${env.A}", "r${run}-${run}"),
        ("${hp.lr}/${hp.other}", "0.1/${hp.other}"),
        ("$${run} $$ ${ ${oc.env:X} ${hyperparameters}", None),
    ],
)
def test_env_gets_only_known_placeholders_filled_and_only_once(typed, filled):
    known = {"run": "r${run}", "hp.lr": "0.1"}
    assert needs_filling(typed, known) == bool(filled)
    assert with_filled({"A": "${run}"}, {"B": typed}, known | {"hyperparameters": []})["B"] == (filled or typed)
