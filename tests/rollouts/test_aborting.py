"""SGLang's way to end a request, at a gateway."""

import trio

from tests.node.swarms import until
from tests.rollouts.swarms import Swarm


async def test_sglangs_client_can_abort_a_request_that_no_volunteer_has(nursery, tmp_path):
    swarm = Swarm(nursery, tmp_path)
    await swarm.open_gateway()
    replies, body = [], {"input_ids": [1], "sampling_params": {"max_new_tokens": 3}}
    async with swarm.client() as client, trio.open_nursery() as nursery:
        root = swarm.gateway.url.removesuffix("/v1")

        async def ask():
            replies.append((await client.post(f"{root}/generate", json=body)).json())

        nursery.start_soon(ask)
        await until(lambda: swarm.gateway.backend.dispatcher.waiting_count)
        await client.post(f"{root}/abort_request", json={"abort_all": True})
        await until(lambda: replies)
        assert not swarm.gateway.backend.dispatcher.waiting_count
        ann = await swarm.add("ann")
        await ask()
    aborted, done = replies
    assert (aborted["output_ids"], aborted["meta_info"]["finish_reason"]) == ([], {"type": "abort"})
    assert (done["output_ids"], done["meta_info"]["worker"]) == ([2, 3, 4], ann.id)
