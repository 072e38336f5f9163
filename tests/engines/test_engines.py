import gc
import os
import threading
import tracemalloc

import numpy as np
import pytest

from pulse_p2p.engines import external, sparse_disk
from pulse_p2p.engines.choices import OnSwitch
from pulse_p2p.engines.engine import EngineSettings
from pulse_p2p.engines.external import vllm
from pulse_p2p.engines.folders import Folders
from pulse_p2p.errors import BadInput
from pulse_p2p.model.host_copy import Change
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.table import Tensor
from tests.checkpoints import CONFIG, training, write_folder, write_shard
from tests.commands import refusal
from tests.engines.stand_ins import FakeSglang, FakeVllm, read_tensors, read_weights
from tests.model.following import Stepped, publish_folder, revoke_after
from tests.processes import eventually
from tests.runs import Run

every_engine = pytest.mark.parametrize("rig", ["sparse", "reload", "sglang"], indirect=True)
both_vllms = pytest.mark.parametrize("rig", ["sparse", "reload"], indirect=True)
sparse_only = pytest.mark.parametrize("rig", ["sparse"], indirect=True)
sglang_only = pytest.mark.parametrize("rig", ["sglang"], indirect=True)


class Rig:
    """A run at version 0, and an engine that was started on other weights of the same shapes."""

    def __init__(self, root, kind):
        self.root, self.kind, self.run = root, kind, Run(root, weights=20_000)
        self.run.publish()
        other = write_folder(root / "other", next(training(weights=20_000, seed=1)))
        if kind == "sglang":
            self.engine = FakeSglang(other, "admin", "client")
        else:
            self.engine = FakeVllm(other, kind == "sparse")
        self.start_node()

    def start_node(self, **settings):
        home, name = Home(self.run.path), "sglang" if self.kind == "sglang" else "vllm"
        self.folders = Folders(home, self.root / "engine")
        keys = {"key": "admin", "api_key": "client"} if self.kind == "sglang" else {}
        settings = EngineSettings(name, self.engine.url, **keys | settings)
        self.node = Stepped(home, external.named(name)(home, self.folders, settings))

    def weights(self, version):
        return read_weights(self.run.folders[version])

    def assert_serves(self, version, after_s=0.0):
        assert self.node.step(after_s) == version, self.node.error
        assert self.engine.generate() == self.weights(version)
        assert self.engine.label.startswith(f"v{version}-")


@pytest.fixture
def rig(tmp_path, request):
    made = Rig(tmp_path, request.param)
    yield made
    made.engine.close()
    assert made.engine.faults == []


@every_engine
def test_an_engine_follows_exactly_and_jumps_to_the_newest(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    head = rig.run.publish(3)
    rig.assert_serves(4)
    assert rig.node.announced == [0, 1, 4]
    assert rig.engine.label == f"v4-{head.weights_id.hex()}"


@sparse_only
def test_sparse_updates_write_no_folder_and_leave_no_file(rig):
    rig.assert_serves(0)
    files = set(rig.folders.root.rglob("*"))
    for version in (1, 2, 3):
        rig.run.publish()
        rig.assert_serves(version)
    assert rig.engine.calls.count("/collective_rpc") == 1
    assert set(rig.folders.root.rglob("*")) == files


@sparse_only
def test_with_out_sparse_updates_keep_the_folder_current_too(rig):
    rig.start_node(every_folder=True)
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    assert read_weights(rig.folders.root / "current") == rig.weights(1)
    assert rig.engine.calls.count("/collective_rpc") == 1


@every_engine
def test_a_version_that_the_engine_fails_on_is_never_served_and_the_next_is_exact(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    rig.run.publish()
    rig.engine.rejects = rig.weights(2).__eq__
    rig.assert_serves(1)
    assert "version 2" in rig.node.error and "out of memory" in rig.node.error
    rig.assert_serves(1, after_s=5)
    rig.run.publish()
    reloads = rig.engine.calls.count("/collective_rpc")
    rig.assert_serves(3)
    assert (rig.node.announced, rig.node.error) == ([0, 1, 3], None)
    assert rig.engine.calls.count("/collective_rpc") == reloads + (rig.kind == "reload")


@every_engine
def test_an_engine_stays_paused_until_a_known_version_loads(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.engine.rejects = lambda _: True
    assert rig.node.step() is None
    assert rig.engine.paused and "stays paused" in rig.node.error
    rig.engine.rejects = lambda _: False
    rig.assert_serves(1, after_s=5)


@pytest.mark.parametrize(
    ("rig", "route"),
    [
        ("sparse", "/update_weights"),
        ("sparse", "/finish_weight_update"),
        ("sparse", "/resume"),
        ("reload", "/update_weight_version"),
        ("sglang", "/continue_generation"),
    ],
    indirect=["rig"],
)
def test_a_node_that_died_in_the_pause_resumes_the_engine_on_known_weights(rig, route):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    rig.run.publish()
    call = rig.node.target._call

    def die_there(path, *arguments, **options):
        if path == route:
            raise SystemExit
        return call(path, *arguments, **options)

    rig.node.target._call = die_there
    with pytest.raises(SystemExit):
        rig.node.step()
    rig.engine.paused = True
    rig.start_node()
    rig.assert_serves(2)
    rig.run.publish()
    rig.engine.calls.clear()
    rig.assert_serves(3)
    assert ("/collective_rpc" in rig.engine.calls) == (rig.kind == "reload")


@every_engine
def test_an_engine_that_restarts_on_its_original_checkpoint_is_brought_to_the_head(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    rig.engine.broken_routes = {"/weight_info", "/model_info"}
    assert rig.node.step() is None and rig.node.error
    rig.engine.restart()
    rig.engine.broken_routes = set()
    rig.assert_serves(1)
    rig.run.publish()
    rig.assert_serves(2)
    assert (rig.node.announced, rig.node.error) == ([0, 1, 1, 2], None)


@both_vllms
def test_a_cache_reset_that_answers_false_leaves_no_stale_prefix(rig, monkeypatch):
    rig.assert_serves(0)
    rig.run.publish()
    rig.engine.cache_refusals = 2
    rig.assert_serves(1)
    rig.run.publish()
    monkeypatch.setattr(vllm, "CACHE_PATIENCE_S", 0)
    rig.engine.cache_refusals = 1
    rig.assert_serves(1)
    assert "prefix cache" in rig.node.error


@every_engine
def test_requests_in_flight_finish_before_the_switch(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.engine.start_request()
    rig.engine.calls.clear()

    def finish_once_it_waits():
        eventually(lambda: {"/pause", "/update_weights_from_disk"} & set(rig.engine.calls))
        rig.engine.finish_request()

    threading.Thread(target=finish_once_it_waits).start()
    rig.assert_serves(1)
    assert rig.engine.aborts == 0


@every_engine
def test_requests_that_outlast_the_deadline_are_ended(rig):
    rig.start_node(drain_s=0.05)
    rig.assert_serves(0)
    rig.run.publish()
    rig.engine.start_request()
    rig.assert_serves(1)
    assert rig.engine.aborts == 1


@every_engine
def test_with_continue_a_request_outlives_switches_and_failed_ones(rig):
    rig.start_node(on_switch=OnSwitch.CONTINUE, drain_s=0)
    rig.assert_serves(0)
    rig.engine.start_request()
    rig.run.publish()
    rig.assert_serves(1)
    rig.run.publish()
    rig.engine.rejects = rig.weights(2).__eq__
    rig.assert_serves(1)
    rig.run.publish()
    rig.assert_serves(3)
    assert rig.engine.aborts == 0 and rig.engine.request_cache == rig.weights(3)


@every_engine
@pytest.mark.parametrize("on_switch", OnSwitch)
def test_a_disowned_version_pauses_the_engine_until_a_good_one(rig, on_switch):
    rig.start_node(on_switch=on_switch)
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    rig.engine.start_request()
    revoke_after(rig.run.path, "none")
    assert rig.node.step() is rig.node.step() is None
    assert rig.engine.paused and rig.engine.aborts == 1
    assert "version 1 is no longer part of the run" in rig.node.error
    for version in (0, 1):
        rig.run.publish()
        rig.assert_serves(version)
    assert (rig.node.withdrawn, rig.node.error) == ([1], None)


@every_engine
def test_a_version_that_was_disowned_while_the_node_was_down_is_withdrawn(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    revoke_after(rig.run.path, "none")
    rig.start_node()
    assert rig.node.step() is None
    assert rig.engine.paused and rig.node.withdrawn == [1]


@every_engine
def test_an_engine_that_was_down_at_a_withdrawal_is_paused_when_it_returns(rig):
    rig.assert_serves(0)
    rig.engine.broken_routes = {"/weight_info", "/model_info", "/pause", "/pause_generation"}
    revoke_after(rig.run.path, "none")
    assert rig.node.step() is None and rig.node.withdrawn == [0]
    assert not (rig.folders.root / "current").is_symlink()
    rig.engine.broken_routes = set()
    for start in (lambda: None, lambda: None, rig.start_node):
        rig.engine.restart(rig.run.folders[0])
        start()
        assert rig.node.step() is None and rig.engine.paused
    rig.run.publish()
    rig.assert_serves(0)


@both_vllms
def test_a_version_that_is_disowned_while_it_loads_is_never_resumed(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.engine.rejects = lambda _: revoke_after(rig.run.path, "none") and False
    rig.engine.calls.clear()
    assert rig.node.step() is None
    assert rig.engine.paused and "/resume" not in rig.engine.calls


@every_engine
def test_a_new_epoch_moves_the_engine_back(rig):
    rig.run.publish(2)
    rig.assert_serves(2)
    revoke_after(rig.run.path, 1)
    rig.assert_serves(1)
    rig.run.publish()
    rig.assert_serves(2)


@every_engine
@pytest.mark.parametrize("change", ["config", "tensor"])
def test_a_change_that_needs_a_restart_is_refused_by_name(rig, change):
    rig.assert_serves(0)
    tensors, files = rig.weights(0), dict(CONFIG)
    if change == "config":
        files["config.json"] = b'{"model_type": "toy", "rope_theta": 5}'
    else:
        tensors["extra"] = ("U8", [1], b"x")
    rig.run.folders[1] = write_folder(rig.root / "changed", tensors, files=files)
    manifest = publish_folder(rig.run.path, rig.run.folders[1])
    rig.assert_serves(0)
    assert ("'rope_theta'" if change == "config" else "'extra'") in rig.node.error
    assert f"on {rig.folders.path(manifest)}" in rig.node.error
    rig.engine.restart(rig.folders.path(manifest))
    rig.assert_serves(1, after_s=5)


@every_engine
def test_code_never_reaches_an_engine_without_the_opt_in(rig):
    rig.assert_serves(0)
    folder = write_folder(rig.root / "code", rig.weights(0), files={**CONFIG, "run.sh": b"true"})
    publish_folder(rig.run.path, folder, ["*.sh"])
    rig.assert_serves(0)
    assert "--allow-code" in rig.node.error


@sparse_only
def test_a_model_that_sparse_disk_cannot_plan_gets_full_reloads(rig):
    rig.engine.plannable = False
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    assert "/update_weights" not in rig.engine.calls


@sparse_only
def test_replaced_weights_are_reloaded_and_patches_then_go_on(rig):
    rig.assert_serves(0)
    rig.run.publish()
    rig.assert_serves(1)
    steps = training(weights=20_000, seed=2)
    for version in (2, 3):
        tensors = next(steps)
        tensors["norm"] = ("BF16", [7], bytes([version, 0x80]) * 7)  # subnormals
        rig.run.folders[version] = write_folder(rig.root / f"new-{version}", tensors)
        publish_folder(rig.run.path, rig.run.folders[version])
        rig.assert_serves(version)
        assert rig.engine.calls.count("/collective_rpc") == 2


@sparse_only
@pytest.mark.parametrize(("shards", "path"), [(2, "head"), (1, "head/model"), (1, "head")])
def test_an_extra_part_reaches_vllm_only_if_it_loads_that_file(rig, shards, path):
    revoke_after(rig.run.path, "none")
    steps = training(weights=20_000)
    for version in (0, 1):
        folder = write_folder(rig.root / f"parts-{version}", next(steps), shards)
        (head := folder / f"{path}.safetensors").parent.mkdir(exist_ok=True)
        write_shard(head, {"value": ("U8", [1], bytes([version]))})
        rig.run.folders[version] = folder
        publish_folder(rig.run.path, folder)
        rig.assert_serves(version)
    assert rig.engine.calls.count("/collective_rpc") == 1 + ("value" in rig.engine.weights)


def test_a_tensor_past_2_to_the_31_elements_gets_wide_indices(tmp_path):
    change = Change(np.array([2**31]), np.array([7], "<u2"))
    sparse_disk.write(tmp_path / "patch", {Tensor("big", "BF16", (2**31 + 1,)): change})
    assert read_tensors(tmp_path / "patch") == {
        "0.indices": ("I64", [1], (2**31).to_bytes(8, "little")),
        "0.values": ("BF16", [1], b"\x07\0"),
    }


@sparse_only
@pytest.mark.slow
def test_200_versions_leave_memory_threads_and_file_handles_flat(rig):
    def follow(count):
        for _ in range(count):
            checkpoint = Checkpoint(rig.run.next_checkpoint())
            manifest = publish(publisher, checkpoint, base_every=10, cache=False)
            assert rig.node.step() == manifest.version
        rig.engine.calls.clear()
        gc.collect()
        return threading.active_count(), len(os.listdir("/dev/fd"))  # noqa: PTH208

    publisher = Home(rig.run.path)
    threads, handles = follow(160)
    tracemalloc.start()
    try:
        follow(20)
        before_bytes = tracemalloc.get_traced_memory()[0]
        later = follow(20)
        grown_bytes = tracemalloc.get_traced_memory()[0] - before_bytes
    finally:
        tracemalloc.stop()
    assert later[0] <= threads + 2 and later[1] <= handles + 2
    assert grown_bytes < 200_000  # five copies of the model, in twenty versions


@sglang_only
@pytest.mark.parametrize(
    ("its_keys", "our_keys", "remedy"),
    [
        ((None, None), (None, None), "start it with --admin-api-key"),
        ((None, "client"), ("client", None), "start it with --admin-api-key"),
        (("admin", None), (None, None), "its --admin-api-key with --engine-key"),
        (("admin", "client"), ("client", None), "its --admin-api-key with --engine-key"),
        (("admin", "client"), ("admin", None), "its --api-key with --engine-api-key"),
        (("admin", None), ("admin", None), None),
        (("same", "same"), ("same", None), None),
    ],
)
def test_sglang_needs_both_its_keys_and_a_missing_one_is_named(rig, its_keys, our_keys, remedy):
    rig.engine.admin_key, rig.engine.api_key = its_keys
    rig.start_node(key=our_keys[0], api_key=our_keys[1])
    if remedy:
        assert rig.node.step() is None
        assert remedy in rig.node.error and "paused" not in rig.node.error
    else:
        rig.assert_serves(0)


@pytest.mark.parametrize("which", ["key", "api_key"])
def test_a_key_that_no_header_can_carry_is_refused(which):
    with pytest.raises(BadInput, match="ASCII"):
        EngineSettings("sglang", **{which: "secret\n"})


@sglang_only
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "d"}, "draft-model"),
        ({"hicache_storage_backend": "file"}, "without --hicache-storage-backend"),
        ({"disaggregation_mode": "prefill"}, "--on-switch drain"),
    ],
)
def test_sglang_options_that_an_update_would_spoil_are_refused(rig, options, remedy):
    rig.start_node(on_switch=OnSwitch.CONTINUE)
    usual = rig.engine.options
    rig.engine.options = usual | options
    assert rig.node.step() is None and remedy in rig.node.error
    assert "/update_weights_from_disk" not in rig.engine.calls
    rig.engine.options = usual | {"speculative_algorithm": "NGRAM"}
    rig.assert_serves(0, after_s=5)


@sparse_only
def test_vllm_without_its_rl_routes_is_named(rig):
    rig.engine.broken_routes = {"/weight_info"}
    assert rig.node.step() is None and "VLLM_SERVER_DEV_MODE=1" in rig.node.error
    assert "0.27 or later" in rig.node.error


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "http://", "ftp://127.0.0.1", "http://127.0.0.1:x"]
)
def test_a_bad_engine_url_is_refused(url):
    with pytest.raises(BadInput, match="not an engine's URL"):
        EngineSettings("vllm", url)


@sglang_only
def test_the_node_command_drives_an_engine_without_torch(rig, start_process):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PULSE_P2P_ENGINE_KEY": "admin"}
    flags = "--engine", "sglang", "--engine-url", f"{rig.engine.url}/v1/"
    flags += "--engine-api-key", "client", "--on-switch", "continue"
    rig.engine.start_request()
    node = start_process("publisher", *flags, env=environment)
    node.wait_for("serving", version=0)
    rig.run.publish()
    node.wait_for("serving", version=1)
    assert rig.engine.generate() == rig.engine.request_cache == rig.weights(1)
    assert "numpy" in (imports := node.log.read_text()) and " torch\n" not in imports


def test_engine_flags_without_an_engine_are_refused(tmp_path):
    assert "--engine vllm" in refusal("node", "--home", tmp_path, "--engine-dir", tmp_path)
    assert "--on-withdraw needs" in refusal("node", "--home", tmp_path, "--on-withdraw", "true")
    assert "--work needs --engine" in refusal("node", "--work", "--home", tmp_path)
    assert "choose from sglang, vllm" in refusal("node", "--engine", "tgi", "--home", tmp_path)
