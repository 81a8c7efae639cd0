"""The agents' protocol over thousands of seeded schedules with delays, drops, cuts, deaths and stops."""

from collections import Counter

import pytest

from tests.support.simulation import Simulation


@pytest.mark.parametrize("batch", range(4))
def test_every_node_ends_and_none_claims_a_success_that_did_not_happen(batch):
    seen = Counter()
    for seed in range(batch * 500, (batch + 1) * 500):
        played = Simulation(seed).run()
        world, states = played.world, {host: outcome.state for host, outcome in played.outcomes.items()}
        assert not world.violations, seed
        assert states.keys() | world.dead == set(world.hosts), seed
        assert all(world.settled.get(host) == state for host, state in states.items()), seed
        if "completed" in states.values():
            assert (world.finalized, world.published) == (1, True), seed
            assert states.get("algo-1", "completed") == "completed", seed
        verdicts = {outcome.verdict.summary for outcome in played.outcomes.values() if outcome.verdict}
        assert len({summary for summary in verdicts if " algo-" in summary and "failed" in summary}) <= 1, seed
        seen.update([*states.values(), *(f"restart {restart}" for _, restart in played.consoles["algo-1"].verdicts)])
    assert min(seen[kind] for kind in ("completed", "failed", "stopped", "restart True", "restart False")) >= 20


def test_a_bad_network_alone_never_fails_a_job():
    for seed in range(300):
        played = Simulation(seed, calm=True).run()
        assert [outcome.state for outcome in played.outcomes.values()] == ["completed"] * len(played.world.hosts), seed
