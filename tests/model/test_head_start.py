"""Blocks are decoded as their chunks arrive, and count only if the signed weights id agrees."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pulse_p2p import Subscriber
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.host_copy import HostCopy, Preparation
from pulse_p2p.node import status
from pulse_p2p.store.drafts import DraftFolder
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import flip_bit
from tests.drafts import MODEL, small_segments  # noqa: F401
from tests.processes import eventually
from tests.runs import Run

pytestmark = pytest.mark.usefixtures("small_segments")


class Server:
    """A host copy at version 0 on the publisher's own home, which says what it decodes."""

    def __init__(self, run, monkeypatch):
        self.run, self.home, self.host, self.decoded = run, Home(run.path), HostCopy(), []
        self.host.apply(self.host.changes_to(self.home, self.home.require()))
        decode = Preparation.decode

        def note(preparation, block):
            self.decoded.append(block.tensor.name)
            return decode(preparation, block)

        monkeypatch.setattr(Preparation, "decode", note)

    def decode_ahead(self):
        self.decoded = []
        while self.host.decode_ahead(self.home):
            pass
        return sorted(self.decoded)

    def switch(self):
        self.decoded = []
        self.home.refresh()
        self.host.apply(self.host.changes_to(self.home, target := self.home.require()))
        expected = Checkpoint(self.run.folders[target.version])
        for block in expected.layout.blocks:
            assert np.array_equal(self.host.weights.read(block), expected.read(block))
        return sorted(self.decoded)


@pytest.fixture
def server(tmp_path, monkeypatch):
    (run := Run(tmp_path, **MODEL)).publish()
    with status.claim(run.path):  # as a node does
        yield Server(run, monkeypatch)


def test_only_the_blocks_of_the_last_chunk_are_left_for_the_switch(server):
    server.run.publish()
    assert server.decode_ahead() == ["embed"]
    assert server.switch() == ["mlp", "norm"]
    assert server.decode_ahead() == []


def test_a_block_waits_until_all_of_its_chunks_match_their_hashes(server):
    server.run.publish()
    folder = DraftFolder(server.home)
    path = folder.patch_path(folder.news()[0].item)
    flip_bit(path, 20_000)
    assert server.decode_ahead() == []
    flip_bit(path, 20_000)
    assert server.decode_ahead() == ["embed"]


def test_a_subscriber_decodes_while_it_waits(server):
    model = torch.nn.ParameterDict(load_file(server.run.folders[0] / "model.safetensors"))
    with Subscriber(model, server.run.path) as subscriber:
        subscriber.prepare()
        subscriber.commit()
        server.run.publish()
        server.decoded.clear()
        eventually(lambda: not subscriber.wait(2, timeout_s=0.05) and server.decoded == ["embed"])
        subscriber.prepare()
        assert (subscriber.commit().version, sorted(server.decoded)) == (1, sorted(model))
    for name, tensor in load_file(server.run.folders[1] / "model.safetensors").items():
        assert torch.equal(model[name], tensor)


def abandon_a_draft(server):
    def fail(*_):
        raise Unavailable("the disk is full")

    with pytest.MonkeyPatch.context() as patched, pytest.raises(Unavailable):
        patched.setattr("pulse_p2p.owner.publish.sign", fail)
        server.run.publish()
    assert server.decode_ahead() == ["embed"]


def test_blocks_of_an_abandoned_draft_are_decoded_again(server):
    abandon_a_draft(server)
    server.run.publish()
    assert "embed" in server.switch()


def test_a_later_draft_replaces_an_abandoned_one(server):
    abandon_a_draft(server)
    server.run.publish()
    assert server.decode_ahead() == ["embed"]
    assert server.switch() == ["mlp", "norm"]


def test_a_head_start_is_not_used_across_two_versions(server):
    server.run.publish()
    assert server.decode_ahead() == ["embed"]
    server.run.publish()
    assert server.switch() == ["embed", "mlp", "norm"]


def test_where_memory_is_short_it_leaves_the_rest_for_the_switch(server, tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_p2p.model.host_copy.EARLY_SHARE", 0)
    server.host = HostCopy(overflow=tmp_path)
    server.switch()
    server.run.publish()
    assert server.decode_ahead() == []
    assert server.switch() == ["embed", "mlp", "norm"]
