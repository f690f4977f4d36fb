import asyncio

import pytest

from tests.api.support import keep_busy
from workers import ANY, Executor, RemoteChannel, add_workers, everywhere, my_id, pmap, remote_call, remote_call_fetch


def test_futures_are_awaited_while_the_loop_goes_on(pair):
    gate = RemoteChannel()

    async def main():
        waiting = asyncio.ensure_future(remote_call(gate.take, 2))
        assert await asyncio.gather(*(remote_call(abs, 3, -n) for n in range(5))) == list(range(5))
        with pytest.raises(ZeroDivisionError):
            await remote_call(divmod, ANY, 1, 0)
        await asyncio.get_running_loop().run_in_executor(Executor(), gate.put, "item")
        return await waiting

    assert asyncio.run(main()) == "item"


def test_giving_up_an_await_cancels_a_call_that_has_not_started(pair):
    keep_busy(2)
    future = remote_call(my_id, 2)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.05))
    assert future.cancelled()


def test_the_blocking_calls_work_under_a_running_loop(cluster):
    async def main():
        with add_workers(1):
            return everywhere(my_id), pmap(abs, [-1]), remote_call_fetch(my_id, ANY)

    assert asyncio.run(main()) == ({2: 2}, [1], 2)


def test_a_call_can_run_a_loop_that_awaits_other_calls(pair):
    async def ask_around():
        return await asyncio.gather(*(remote_call(my_id, id) for id in (1, 2, 3)))

    assert remote_call_fetch(lambda: asyncio.run(ask_around()), 2) == [1, 2, 3]
