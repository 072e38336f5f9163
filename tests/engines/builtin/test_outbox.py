"""The outcomes of a request reach the event loop whole, in order, and in few wakings."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from pulse_p2p.engines.builtin import outbox
from pulse_p2p.engines.builtin.outbox import Outbox


@pytest.mark.parametrize(("is_streamed", "early"), [(False, [[1]]), (True, [[1], [2], [3]])])
def test_later_tokens_wait_for_the_end_unless_a_client_reads_along(monkeypatch, is_streamed, early):
    async def main():
        box, sent = Outbox(is_streamed=is_streamed), []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(box.deliver, sent.append)
            for pieces in [1], [2], [3]:
                box.put(pieces)
            await wait_all_tasks_blocked(0.01)
            assert sent == early
            box.put(None)
        assert sent == [[1], [2], [3]]

    monkeypatch.setattr(outbox, "GATHER_S", 1e9)
    trio.run(main)


def test_the_tokens_before_an_error_are_not_lost():
    async def main():
        box, sent = Outbox(is_streamed=False), []
        for outcome in [1], [2], MemoryError():
            box.put(outcome)
        with pytest.raises(MemoryError):
            await box.deliver(sent.append)
        assert sent == [[1], [2]]

    trio.run(main)
