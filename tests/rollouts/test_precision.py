"""8-bit volunteers at a real gateway."""

import pytest
import trio
from msgspec.structs import replace

from pulse_p2p.rollouts.core.verdicts import Verdict
from tests.node.swarms import until
from tests.rollouts.swarms import Counter, Swarm, counting, ids_of


@pytest.fixture
def swarm(nursery, tmp_path):
    return Swarm(nursery, tmp_path)


def counter(swarm, precision, stops_at=None):
    backend = Counter(swarm.manifest)
    backend.precision, backend.stops_at = precision, stops_at
    return backend


async def test_a_run_takes_only_full_precision_unless_its_owner_opts_in(swarm):
    await swarm.open_gateway(max_wait_s=0)
    ann = await swarm.add("ann", backend=counter(swarm, "8bit"))
    await until(lambda: "no 8-bit work" in (ann.role._section().trouble or ""))
    assert "no 8-bit work" in (await swarm.post()).json()["error"]["message"]
    row = (await swarm.volunteers())[ann.id]
    assert (row["precision"], row["slots"]) == ("8bit", 0) and row["state"] != "dropped"
    assert not swarm.evidence(ann) and not ann.backend.jobs


async def test_the_swarm_the_checker_and_every_dialect_learn_the_precision(swarm):
    checked = []
    await swarm.open_gateway(
        precision="8bit", check=1, verifier=lambda r: checked.append(r.precision) or Verdict()
    )
    backend = counter(swarm, "8bit")
    backend.run = _taking_any_prompt(backend.run)
    ann = await swarm.add("ann", backend=backend)
    await until(lambda: ann.role._connection._node.directory.notice)
    assert ann.role._connection._node.directory.notice.precision == "8bit"
    root, limit = swarm.gateway.url.removesuffix("/v1"), {"sampling_params": {"max_tokens": 2}}
    async with swarm.client() as client:
        assert (await client.get(f"{root}/v1/volunteers")).json()["precision"] == "8bit"
        vllm = await client.post(f"{root}/inference/v1/generate", json={"token_ids": [1]} | limit)
        sglang = await client.post(f"{root}/generate", json={"input_ids": [1]} | limit)
    replies = [await swarm.ask(), vllm.json(), sglang.json()["meta_info"]]
    assert [reply["precision"] for reply in replies] == checked == ["8bit"] * 3


def _taking_any_prompt(run):
    async def run_first(job, send):
        await run(replace(job, prompt=job.prompts[0]), send)

    return run_first


@pytest.mark.parametrize(("first", "then"), [("full", "8bit"), ("8bit", "full")])
async def test_a_stream_that_moves_says_8bit_from_its_first_such_token_on(swarm, first, then):
    await swarm.open_gateway(precision="8bit")
    ann, chunks = await swarm.add("ann", backend=counter(swarm, first, stops_at=3)), []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swarm.stream, chunks)
        await until(lambda: len(chunks) == 3)
        await swarm.add("bob", backend=counter(swarm, then))
        await ann.stop()
    assert ids_of(chunks) == counting([1], 6)
    assert [chunk["precision"] for chunk in chunks] == [first] * 3 + ["8bit"] * 3
