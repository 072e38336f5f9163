"""A trainer's own gateway, and a volunteer with a real model."""

from contextlib import closing

import httpx
import openai
import pytest

from pulse_p2p import Publisher, PulseError
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store.home import Home
from tests.model.models import byte_tokenizer, tiny
from tests.processes import LOOPBACK, eventually


def test_a_publisher_gets_rollouts_from_a_volunteer(tmp_path):
    tokenizer, models = byte_tokenizer(), [None]
    with Publisher(tmp_path / "run", tokenizer=tokenizer, listen=LOOPBACK, gateway=True) as trainer:
        published = trainer.publish(tiny(), step=7)
        role, invite = Volunteer(lambda: models[-1]), Invite.decode(trainer.invite)
        with closing(BackgroundNode(tmp_path / "ann", Settings(listen=(), role=role), invite)):
            home = Home(tmp_path / "ann")
            models.append(ServedModel(home, max_batch=1))
            models[-1].switch(eventually(lambda: home.refresh() and home.newest_held()))
            client = openai.OpenAI(base_url=trainer.gateway_url, api_key="none", max_retries=0)
            ask = {"model": "any", "max_tokens": 8, "seed": 1, "logprobs": True, "top_logprobs": 2}
            ask["messages"] = [{"role": "user", "content": "hello"}]
            whole = client.chat.completions.create(**ask, extra_body={"min_version": 0})
            chunks = list(client.chat.completions.create(**ask, stream=True))
            echo = client.completions.create(model="any", prompt="hi", echo=True, logprobs=1)
            models[-1].close()
        assert (whole.step, whole.system_fingerprint) == (7, published.weights_id)
        assert (
            "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
        )
        assert len(whole.choices[0].logprobs.content[0].top_logprobs) == 2
        assert echo.choices[0].text.startswith("hi")
        counted = httpx.post(f"{trainer.gateway_url[:-3]}/tokenize", json={"prompt": "hi"}).json()
        assert counted["tokens"] == tokenizer.encode("hi")
        assert client.models.list().data[0].max_model_len == 4096
        with pytest.raises(PulseError, match="cannot start a gateway"):
            Publisher(tmp_path / "run", gateway={"max_lag": 0})


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"lag": 1}, "no option 'lag'"), ({"check": "all"}, "check"), ({"check": 5}, "from 0 to 1")],
)
def test_a_gateways_wrong_options_are_named(tmp_path, options, cause):
    with pytest.raises(PulseError, match=cause):
        Publisher(tmp_path, gateway=options)
