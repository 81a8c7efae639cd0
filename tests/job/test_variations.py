import pytest

from orchestrator.contract.errors import UsageError
from orchestrator.job.variations import variations


def test_lists_make_a_grid_whose_values_keep_their_spelling():
    assert variations(["hyperparameters.lr=1e-3, 0.10,1e-3", "nodes=1,2"]) == [
        {"hyperparameters.lr": lr, "nodes": nodes} for lr in ("1e-3", "0.10") for nodes in ("1", "2")
    ]


def test_commas_within_brackets_and_quotes_split_nothing():
    each = variations("hyperparameters.x=[1,2],{a: 1, b: 2},'a,b',it's,f(1,2),null")
    assert [one["hyperparameters.x"] for one in each] == [
        ["1", "2"],
        {"a": "1", "b": "2"},
        "a,b",
        "it's",
        "f(1,2)",
        None,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_samples_differ_stay_in_their_range_and_follow_the_seed(seed):
    over = {"a": "loguniform(1e-5,1e-2)", "b": "uniform(0.99990, 0.99999)", "c": "randint(1,3)", "d": ["x", "y"]}
    each = variations(over, 40, seed)
    assert each == variations(over, 40, seed) != variations(over, 40, seed + 1)
    assert all(1e-5 <= float(one["a"]) <= 1e-2 and 0.9999 <= float(one["b"]) <= 0.99999 for one in each)
    assert sum(float(one["a"]) < 1e-3 for one in each) > 15 and len({one["b"] for one in each}) > 30
    assert {one["c"] for one in each} == {"1", "2", "3"}
    assert len({repr(one) for one in variations(["a=1,2,3", "b=1,2,3"], 8, seed)}) == 8


def test_no_run_is_drawn_twice():
    assert len(variations(["a=1,2"], 5)) == len(variations(["a=randint(1,2)"], 5)) == 2


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ([], "say what to vary"),
        (["a=log_uniform(1e-5, 1e-2)"], "log_uniform is no range"),
        (["a"], "lacks a value"),
        (["a=1,,2"], "lacks a value"),
        (["a=[1,2"], "bracket"),
        (["a=1", "a=2"], "twice"),
        (["a=uniform(0,1)"], "--samples"),
        (["a=loguniform(0,1)"], "above zero"),
        (["a=uniform(2,1)"], "lower one first"),
        (["a=uniform(0,inf)"], "two numbers"),
        (["a=1,uniform(0,1)"], "within a list"),
        (["region=us-east-1,us-west-2"], "cannot vary region"),
        ({"a": 3}, "must be a list"),
        ([f"a{number}=1,2,3,4" for number in range(30)], "1 to 1,000 runs"),
    ],
)
def test_a_mistake_is_named(over, message):
    with pytest.raises(UsageError, match=message):
        variations(over)
