"""Naming a run's origin. The process is offline, so all of this works without a network."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from pulse_p2p import PublishCallback, Publisher
from pulse_p2p.errors import BadInput
from pulse_p2p.store.home import Home
from pulse_p2p.store.origin import base_from, open_origin
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import flip_bit, write_chain
from tests.commands import cli, refusal
from tests.hubs import COMMIT, use_cache
from tests.publishing.models import nudge, tiny

NAME = f"lab/toy@{COMMIT[:12]}"


@pytest.fixture
def chain(tmp_path, monkeypatch, home):
    """A new run, and checkpoints of which the first is in the cache as lab/toy."""
    first, *later = write_chain(tmp_path, 5, shards=2)
    cli("init", "--home", home)
    return [use_cache(monkeypatch, tmp_path / "cache", first), *later]


def publish(home, *arguments):
    return json.loads(cli("publish", *arguments, "--home", home, "--json"))


def assert_leads_from(snapshot, path):
    """The newest base is what its patch makes of the origin."""
    base = (home := Home(path)).bases()[-1]
    assert str(base.origin.files) == NAME
    made = base_from(home, base.origin, open_origin(snapshot, base.origin))
    assert hash_blocks(made).weights_id == base.weights_id
    return base


def test_the_pin_outlasts_the_flag_and_its_patch_is_renewed_with_each_base(chain, home):
    made = [publish(home, chain[1], "--origin", "lab/toy")]
    made += [publish(home, folder, "--base-every", 2) for folder in chain[2:4]]
    assert [each["origin"] for each in made] == [NAME, None, NAME]
    assert made[0]["origin_patch_bytes"] < made[2]["origin_patch_bytes"]
    assert assert_leads_from(chain[0], home).origin.weights_id.hex() == cli("hash", chain[0])


def test_a_model_id_is_its_own_origin_unless_that_is_forbidden(chain, home):
    assert publish(home, "lab/toy")["origin"] == NAME
    assert publish(home, "lab/toy", "--origin", "none", "--base-every", 1)["origin"] is None
    assert publish(home, "lab/toy", "--base-every", 1)["origin"] is None


def test_naming_an_origin_later_makes_one_base_and_a_moved_branch_changes_nothing(chain, home):
    publish(home, chain[1])
    assert publish(home, chain[2], "--origin", "lab/toy")["origin"] == NAME
    (chain[0].parents[1] / "refs" / "main").write_text("d1" * 20)
    assert not publish(home, chain[3], "--origin", "lab/toy")["base"]
    assert publish(home, chain[4], "--origin", "lab/toy", "--base-every", 1)["origin"] == NAME


def test_an_origin_that_saves_nothing_is_dropped_with_one_line(chain, home, tmp_path, caplog):
    publish(home, "lab/toy")
    caplog.clear()
    for folder in write_chain(tmp_path / "unrelated", 2, seed=1):
        assert publish(home, folder, "--origin", "lab/toy", "--base-every", 1)["origin"] is None
    assert caplog.messages == [f"no longer offering the origin {NAME}, as its patch saves nothing"]


def test_a_cleared_cache_costs_a_base_its_patch_and_no_more(chain, home, caplog):
    publish(home, "lab/toy")
    shutil.move(chain[0], aside := home.with_name("aside"))
    assert publish(home, chain[1], "--origin", "lab/toy", "--base-every", 1)["origin"] is None
    assert "has no patch from the origin" in caplog.messages[-1]
    shutil.move(aside, chain[0])
    assert publish(home, chain[2], "--base-every", 1)["origin"] == NAME


@pytest.mark.parametrize(("name", "words"), [("lab/typo", "not exist"), ("/a", "owner/name")])
def test_an_origin_that_cannot_be_found_publishes_nothing(chain, home, name, words):
    assert words in refusal("publish", chain[1], "--home", home, "--origin", name)
    with pytest.raises(BadInput, match=words):
        Publisher(home, origin=name, seed=False)
    assert Home(home).ledger.head is None


def test_the_patch_is_mirrored_and_verified(chain, home, tmp_path):
    publish(home, chain[1], "--origin", "lab/toy")
    (item,) = Home(home).ledger.head.origin_items
    cli("mirror", "--home", home, tmp_path / "mirror")
    assert (tmp_path / "mirror" / "items" / item.hex()).exists()
    flip_bit(Home(home).item_path(item), 100)
    assert "the origin patch of version 0 is damaged" in refusal("verify", "--home", home)


@pytest.fixture
def fp32_origin(tmp_path, monkeypatch):
    tiny(hidden_size=128).save_pretrained(tmp_path / "saved")
    return use_cache(monkeypatch, tmp_path / "cache", tmp_path / "saved")


@pytest.mark.parametrize("how", ["full", "lora", "forbidden", "local"])
def test_the_callback_tells_the_origin_and_its_cast_by_itself(fp32_origin, home, tmp_path, how):
    name = tmp_path / "saved" if how == "local" else "lab/toy"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    if how == "lora":
        model = nudge(get_peft_model(model, LoraConfig(r=2)), 1e-5)
        model.config.name_or_path = ""  # so that only the adapter's config can tell
    callback = PublishCallback(home, seed=False, origin=False if how == "forbidden" else None)
    with callback.publisher:
        callback.on_train_begin(None, SimpleNamespace(global_step=0), None, model=model)
    if how in ("full", "lora"):
        base = assert_leads_from(fp32_origin, home)
        assert base.origin.patch.size_bytes < base.base_bytes / 10
    else:
        assert Home(home).ledger.head.origin is None


def test_a_publisher_takes_an_origin_for_any_weights(fp32_origin, home):
    with Publisher(home, origin="lab/toy", dtype=torch.float16, seed=False) as publisher:
        publisher.publish(nudge(tiny(hidden_size=128), 1e-7).state_dict())
    base = assert_leads_from(fp32_origin, home)
    assert base.origin.patch.size_bytes < base.base_bytes / 4
