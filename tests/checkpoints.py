"""Small checkpoints that change the way RL weights do, made without torch."""

import json

import numpy as np

CONFIG = {"config.json": b'{"model_type": "toy"}', "tokenizer.json": b'{"vocab": {"a": 0}}'}


def write_shard(path, tensors):
    """`tensors` maps a name to (dtype, shape, bytes). Written apart from the product's own code."""
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, shape, data) in tensors.items():
        span = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


def write_folder(folder, tensors, shards=1, files=CONFIG):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    if shards == 1:
        write_shard(folder / "model.safetensors", tensors)
        return folder
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    weight_map = {name: names[n % shards] for n, name in enumerate(tensors)}
    for shard in names:
        write_shard(folder / shard, {n: t for n, t in tensors.items() if weight_map[n] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def training(weights=100_000, lr=3e-6, seed=0):
    """Endless BF16 casts of FP32 masters that take small steps."""
    rng = np.random.default_rng(seed)
    shapes = {"embed": (weights // 200, 100), "mlp": (weights // 2,), "norm": (7,)}
    masters = {n: rng.normal(0, 0.02, shape).astype(np.float32) for n, shape in shapes.items()}
    while True:
        yield {
            name: ("BF16", master.shape, (master.view(np.uint32) >> 16).astype("<u2").tobytes())
            for name, master in masters.items()
        }
        for master in masters.values():
            master += lr * rng.standard_normal(master.shape, np.float32)


def write_chain(root, count, shards=1, **options):
    steps = training(**options)
    return [write_folder(root / f"step_{n}", next(steps), shards) for n in range(count)]


def contents(path):
    """Every byte of a file or folder, for comparing."""
    if path.is_file():
        return path.read_bytes()
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def diverge(shard):
    """Turn the last BF16 weight of a safetensors file into NaN."""
    shard.write_bytes(shard.read_bytes()[:-2] + b"\xc0\x7f")


def write_parts(root, kind, count):
    """Versions of a checkpoint of several parts, of which only one is trained."""
    steps, frozen = training(40_000), next(training(40_000, seed=1))
    for number in range(count):
        folder, trained = root / f"step_{number}", next(steps)
        if kind == "pipeline":
            folder.mkdir()
            listed = dict.fromkeys(["unet", "vae", "scheduler"], ("diffusers", "Part"))
            (folder / "model_index.json").write_text(json.dumps(listed))
            write_folder(folder / "unet", trained, shards=2)
            write_folder(folder / "vae", frozen)
        else:
            write_folder(folder, {f"model.{name}": tensor for name, tensor in frozen.items()})
        if kind == "value head":
            write_shard(folder / "value_head.safetensors", trained)
            continue
        if kind == "modules":
            write_folder(folder / "2_Dense", trained)
        (plain := folder / ("1_Pooling" if kind == "modules" else "scheduler")).mkdir()
        (plain / "config.json").write_text("{}")
    return [root / f"step_{number}" for number in range(count)]
