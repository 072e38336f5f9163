import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_p2p import Subscriber, Withdrawn
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.model import binding
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests.checkpoints import flip_bit
from tests.devices import DEVICES, needs_cuda
from tests.model.following import publish_folder, revoke_after
from tests.model.models import Training, load, tiny
from tests.processes import LOOPBACK, PATIENCE_S, eventually


def bits(model):
    return {
        name: (t.dtype, t.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, t in model.state_dict().items()
    }


def addresses(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


def update(subscriber):
    subscriber.prepare()
    return subscriber.commit().version


def rewrite(change):
    def edit(folder):
        tensors = change(load_file(folder / "model.safetensors"))
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        (folder / "model.safetensors").unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return edit


@pytest.fixture
def training(tmp_path):
    made = Training(tmp_path, tiny(tie_word_embeddings=True))
    made.publish()
    return made


@pytest.fixture
def model():
    return tiny(seed=1, tie_word_embeddings=True)


@pytest.fixture
def subscriber(model, training):
    with Subscriber(model, training.home) as made:
        update(made)
        yield made


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"tie_word_embeddings": True}),
        ("llama", torch.float32, {}),
        ("llama", torch.float16, {}),
        ("mixtral", torch.bfloat16, {"num_local_experts": 11}),  # renamed, stacked and joined
        ("qwen3_moe", torch.float32, {"num_experts": 3, "num_experts_per_tok": 2}),
        ("gpt_neox", torch.bfloat16, {}),
    ],
)
def test_a_live_model_equals_from_pretrained_in_place(tmp_path, kind, dtype, settings, device):
    training = Training(tmp_path, tiny(kind, **settings))
    model = tiny(kind, seed=1, dtype=dtype, **settings).to(device)
    places = addresses(model)
    with Subscriber(model, training.home) as subscriber:
        for version, share in enumerate([0.03, 0.03, 1.0]):
            training.publish(share=share)
            before = bits(model)
            subscriber.prepare()
            assert bits(model) == before
            assert bool(subscriber._prepared.update.scatters) == (version == 1)
            assert subscriber.commit().version == version
            assert bits(model) == bits(load(training.folders[-1], dtype=dtype))
        assert subscriber.audit() == [] and addresses(model) == places


def test_a_base_models_prefix_and_compiled_wrappers_are_looked_through(tmp_path, training, model):
    with Subscriber(model.model, training.home) as subscriber:
        update(subscriber)
    assert bits(model) == bits(training.model)
    bare = rewrite(lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()})
    training.publish(bare)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with Subscriber(torch.compile(model, backend="eager"), training.home) as subscriber:
        update(subscriber)
    assert list(bits(model).values()) == list(bits(training.model).values())


@pytest.mark.parametrize("device", DEVICES)
def test_a_tied_head_may_be_absent_equal_or_different(training, model, device):
    def with_head(scale):
        return rewrite(lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] * scale})

    with Subscriber(model.to(device), training.home) as subscriber:
        for scale in (1, 1, 2, 2, None, None):
            training.publish(with_head(scale) if scale else lambda _: None)
            update(subscriber)
            assert bits(model) == bits(load(training.folders[-1]))
            assert (model.lm_head.weight is model.model.embed_tokens.weight) == (scale == 1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_plain_module_keeps_every_bit_of_odd_tensors(tmp_path, device):
    def module():
        made = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.BatchNorm2d(8))
        made.register_buffer("mask", torch.zeros(50, dtype=torch.bool))
        made.register_buffer("scaled", torch.zeros(50, dtype=torch.float8_e4m3fn))
        made.register_buffer("empty", torch.zeros(0, 3))
        made.register_buffer("long", torch.zeros(600_000, dtype=torch.bfloat16))  # two blocks
        return made.requires_grad_(False)

    source, home = module(), Home.create(tmp_path / "home", []).path
    live = module().to(device, memory_format=torch.channels_last)
    with Subscriber(torch.nn.DataParallel(live), home, host_copy=tmp_path / "copy") as subscriber:
        for step, odd in enumerate([float("nan"), 0.0, -0.0]):
            source[0].weight[3, 2, 1, 0] = source.long[-1] = source.long[5] = odd
            source[1].num_batches_tracked += 1
            source.mask[step] = source.scaled.view(torch.uint8)[step] = 1
            save_file(source.state_dict(), tmp_path / f"{step}.safetensors")
            publish_folder(home, tmp_path / f"{step}.safetensors")
            update(subscriber)
            assert bits(live) == bits(source)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t | {"value_head": torch.ones(2)}, "no place for the tensor 'value_head'"),
        (lambda t: t | {"model.norm.weight": torch.ones(2)}, r"'model.norm.weight' has the shape"),
        (lambda t: t | {"model.norm.weight": torch.ones(32).int()}, "'model.norm.weight' is I32"),
        (lambda t: {n: v for n, v in t.items() if "norm" not in n}, "norm.weight', which this"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(training, model, subscriber, change, words):
    training.publish(rewrite(change))
    with pytest.raises(BadInput, match=words):
        subscriber.prepare()
    assert bits(model) == bits(load(training.folders[0]))
    assert "version 1" in Home(training.home).index.get(state.SERVING_ERROR)
    training.publish()
    assert update(subscriber) == 2 and bits(model) == bits(training.model)


def test_without_strict_a_value_head_is_left_out(training, model):
    training.publish(rewrite(lambda tensors: tensors | {"value_head": torch.ones(2)}))
    with Subscriber(model, training.home, strict=False) as subscriber:
        update(subscriber)
    assert bits(model) == bits(training.model)


def test_a_value_head_in_a_file_of_its_own_needs_no_place(training, model, subscriber):
    for value in (1.0, 2.0):
        head = {"v_head.weight": torch.tensor([value]), "model.norm.weight": torch.ones(3)}
        training.publish(lambda folder, head=head: save_file(head, folder / "head.safetensors"))
        update(subscriber)
        assert bits(model) == bits(training.model) and subscriber.audit() == []


def test_a_changed_config_is_refused_unless_it_changes_nothing(training, subscriber):
    training.model.config.use_cache = False
    training.publish()
    assert update(subscriber) == 1
    training.model.config.rms_norm_eps = 0.1
    training.publish()
    with pytest.raises(BadInput, match="'rms_norm_eps'"):
        subscriber.prepare()


def test_an_offloaded_model_is_refused(training):
    with pytest.raises(BadInput, match="offloaded"):
        Subscriber(torch.nn.Linear(2, 2, device="meta"), training.home)


def test_a_failed_commit_is_undone(training, model, subscriber, monkeypatch):
    training.publish()
    subscriber.prepare()
    done, scatter = [], binding._scatter

    def fail_halfway(*arguments):
        done.append(scatter(*arguments))
        if len(done) == 5:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(binding, "_scatter", fail_halfway)
    with pytest.raises(torch.OutOfMemoryError):
        subscriber.commit()
    assert subscriber.current.version == 0 and bits(model) == bits(load(training.folders[0]))
    with pytest.raises(BadInput, match="nothing is prepared"):
        subscriber.commit()
    assert update(subscriber) == 1 and bits(model) == bits(training.model)


@pytest.mark.parametrize("device", DEVICES)
def test_an_audit_names_and_repairs_what_changed_behind_its_back(
    training, model, subscriber, device
):
    model.to(device).model.norm.weight.data[3] += 1
    subscriber._settled.result()  # the host copy follows a commit in the background
    next(iter(subscriber._live._host.weights.arrays.values()))[0] ^= 1
    assert subscriber.audit(repair=False) == ["model.norm.weight"]
    assert subscriber.audit() == ["model.norm.weight"]
    assert subscriber.audit() == [] and bits(model) == bits(training.model)


def test_a_damaged_host_copy_never_reaches_the_model(training, model, subscriber):
    subscriber.audit()
    for array in subscriber._live._host.weights.arrays.values():
        array[:8] = 0
    training.publish()
    assert update(subscriber) == 1 and bits(model) == bits(training.model)


def test_a_damaged_patch_is_refused_and_marked(training, subscriber):
    manifest, home = training.publish(), Home(training.home)
    flip_bit(home.item_path(manifest.patch.item), 100)
    with pytest.raises(Damaged, match="patch of version 1"):
        subscriber.prepare()
    assert subscriber.wait(timeout_s=0) is None and subscriber.current.version == 0


def test_preparing_again_jumping_going_back_and_pruning_are_exact(training, model, subscriber):
    for _ in range(2):
        training.publish()
        subscriber.prepare()
    assert subscriber.commit().version == 2 and bits(model) == bits(training.model)
    revoke_after(training.home, 1)
    assert subscriber.wait().version == update(subscriber) == 1
    assert bits(model) == bits(load(training.folders[1]))
    for _ in range(5):
        training.publish(base_every=2)
    assert update(subscriber) == 6 and bits(model) == bits(training.model)
    subscriber.prepare(5)
    assert subscriber.commit().version == 5 and bits(model) == bits(load(training.folders[-2]))


def test_a_subscriber_is_told_of_a_disowned_version_and_goes_on_with_the_next(training, model):
    told = []
    with Subscriber(model, training.home, on_withdraw=told.append) as subscriber:
        update(subscriber)
        served = subscriber.current
        revoke_after(training.home, "none")
        assert subscriber.current is None  # even before the next call
        assert subscriber.wait(timeout_s=0) is subscriber.wait(timeout_s=0) is None
        assert told == [served]
        assert "no longer part of the run" in Home(training.home).index.get(state.SERVING_ERROR)
        training.publish()
        assert subscriber.wait() == subscriber.prepare() == subscriber.commit() != served
        assert subscriber.current.version == 0 and bits(model) == bits(training.model)


def test_a_version_that_is_disowned_once_prepared_is_not_committed(training, model, subscriber):
    training.publish()
    subscriber.prepare()
    revoke_after(training.home, 0)
    with pytest.raises(Withdrawn, match="version 1"):
        subscriber.commit()
    assert subscriber.current.version == 0 and bits(model) == bits(load(training.folders[0]))


def test_wait_returns_news_or_times_out(training, subscriber):
    assert subscriber.wait(timeout_s=0.01) is None
    publisher = threading.Thread(target=lambda: [training.publish(step=7) for _ in range(2)])
    publisher.start()
    news = subscriber.wait(2, timeout_s=PATIENCE_S)
    publisher.join()
    assert (news.version, news.step) == (2, 7)
    assert subscriber.prepare() == subscriber.commit() == subscriber.wait(1) == news
    eventually(lambda: Home(training.home).index.get(state.SERVED) == 2)


def test_a_subscriber_joins_by_invite_with_a_node_of_its_own(tmp_path, training, model):
    events = {}
    settings = Settings(listen=(LOOPBACK,))
    seed = BackgroundNode(training.home, settings, emit=lambda e, **f: events.setdefault(e, f))
    try:
        invite = events["ready"]["invite"]
        with Subscriber(model, tmp_path / "volunteer", join=invite, listen=LOOPBACK) as subscriber:
            for version in (0, 1):
                assert subscriber.wait(timeout_s=PATIENCE_S).version == version
                assert update(subscriber) == version and bits(model) == bits(training.model)
                training.publish()
    finally:
        seed.close()


@pytest.mark.gpu
@needs_cuda
def test_a_commit_needs_no_room_for_a_second_copy(tmp_path):
    training = Training(tmp_path, tiny(hidden_size=512, intermediate_size=2048))
    model = tiny(seed=1, hidden_size=512, intermediate_size=2048).cuda()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_allocated()
    with Subscriber(model, training.home) as subscriber:
        for _ in range(2):
            training.publish()
            update(subscriber)
        assert subscriber.audit() == []
    assert torch.cuda.max_memory_allocated() - before_bytes < model.get_memory_footprint() / 10
