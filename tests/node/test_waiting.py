"""The agent waits for each task that it cancels, so one lost cancellation would hold the job until it is killed."""

import asyncio
from types import SimpleNamespace

import pytest

from orchestrator.node.checkpoints.service import NodeCheckpoints
from orchestrator.node.system import clock


async def pass_turns(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns", range(6))
def test_the_wait_for_a_listing_can_be_cancelled_just_as_a_save_is_seen(turns):
    async def main():
        service = SimpleNamespace(folder=SimpleNamespace(serial=0), _changed=asyncio.Event())
        listening = asyncio.create_task(NodeCheckpoints._wait_for_change(service, after=0))
        await pass_turns(3)
        service._changed.set()
        await pass_turns(turns)
        listening.cancel()
        await pass_turns(10)
        return listening.cancelled()

    assert asyncio.run(main())


@pytest.mark.parametrize("turns", range(6))
def test_an_error_does_not_take_the_place_of_a_cancellation(turns):
    async def main():
        answer = asyncio.get_running_loop().create_future()
        waiting = asyncio.create_task(clock.wait_for(answer, 60))
        await pass_turns(3)
        answer.set_exception(ConnectionResetError())
        await pass_turns(turns)
        was_running = waiting.cancel()
        (outcome,) = await asyncio.gather(waiting, return_exceptions=True)
        assert isinstance(outcome, asyncio.CancelledError if was_running else ConnectionResetError)

    asyncio.run(main())


def test_what_takes_too_long_has_ended_before_the_timeout_is_raised():
    async def main():
        assert await clock.wait_for(asyncio.sleep(0, "in time"), 60) == "in time"
        slow = asyncio.create_task(asyncio.sleep(60))
        with pytest.raises(asyncio.TimeoutError):
            await clock.wait_for(slow, 0.01)
        assert slow.cancelled()

    asyncio.run(main())
