"""Have vLLM's own sparse_disk reader apply our patch files, without a GPU or an installed vLLM.

    pip download --no-deps vllm==0.35.0
    python -m scripts.check.vllm_reader vllm-0.35.0-*.whl CHECKPOINT...

Its module runs unchanged. The rest of vLLM is stubbed: the loader reads a folder, and the load plan
gives this worker each tensor in two parts, as sharding would. Halfway, the engine is reloaded from
a folder and initialised again, as after a failure.
"""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVarTuple
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

from pulse_p2p.engines import sparse_disk
from pulse_p2p.model.host_copy import HostCopy
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint

READER = "vllm/distributed/weight_transfer/sparse_disk_engine.py"
STUBBED = """
    config.weight_transfer distributed.weight_transfer.base logger utils.torch_utils
    distributed.weight_transfer.sparse_nccl_engine utils.platform_utils
    v1.kv_offload.cpu.host_register model_executor.model_loader
    model_executor.model_loader.default_loader model_executor.model_loader.reload
    model_executor.model_loader.reload.direct platforms
"""
Types = TypeVarTuple("Types")


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Base(Generic[*Types]):
    def __init__(self, _: object, config: Any, device: torch.device, model: Any) -> None:
        self.vllm_config, self.model_config, self.device, self.model = config, None, device, model


def read(folder: Path) -> dict[str, torch.Tensor]:
    return {n: t for shard in folder.glob("*.safetensors") for n, t in load_file(shard).items()}


class Loader:
    def get_all_weights(self, _: object, model: Any) -> Any:
        return read(model.folder).items()


def plan_loads(model: Any, _: object) -> Any:
    def parts(name: str) -> list[tuple[Any, torch.Tensor]]:
        rows, *rest = (tensor := model.weights[name]).shape
        cuts = (0, rows // 2), (rows // 2, rows)
        return [((cut, *((0, size) for size in rest)), tensor[slice(*cut)]) for cut in cuts]

    return MagicMock(get_dest=parts, get_boxes=lambda name: [box for box, _ in parts(name)])


def import_reader(wheel: Path) -> Any:
    stubs = {name: MagicMock() for name in STUBBED.split()}
    base = stubs["distributed.weight_transfer.base"]
    base.ParamMeta, base.WeightTransferEngine = ParamMeta, Base
    base.TrainerWeightTransferEngine = Base
    base.WeightTransferInitInfo = base.WeightTransferUpdateInfo = base.TrainerInitInfo = object
    stubs["model_executor.model_loader"].get_model_loader = lambda _: Loader()
    stubs["model_executor.model_loader.default_loader"].DefaultModelLoader = Loader
    stubs["model_executor.model_loader.reload"].plan_loads = plan_loads
    sys.modules.update({f"vllm.{name}": stub for name, stub in stubs.items()})
    sys.modules["reader"] = module = ModuleType("reader")
    exec(compile(zipfile.ZipFile(wheel).read(READER), READER, "exec"), module.__dict__)
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    arguments = parser.parse_args()
    reader, folders = import_reader(arguments.wheel), arguments.checkpoints
    blank = {name: torch.zeros_like(tensor) for name, tensor in read(folders[0]).items()}
    model, host = SimpleNamespace(folder=None, weights=blank), HostCopy()
    engine = reader.SparseDiskWeightTransferEngine(None, MagicMock(), torch.device("cpu"), model)
    with tempfile.TemporaryDirectory() as scratch:
        home, patches = Home.create(Path(scratch, "home"), []), Path(scratch)
        for number, folder in enumerate(folders):
            changes = host.changes_to(home, publish(home, Checkpoint(folder), cache=False))
            path = sparse_disk.path_of(patches, number)
            if is_reload := number in (0, len(folders) // 2):
                model.folder = folder
                for earlier in range(number + 1):
                    sparse_disk.write(sparse_disk.path_of(patches, earlier), {})
                engine.init_transfer_engine(reader.SparseDiskWeightTransferInitInfo(scratch, 0))
            else:
                sparse_disk.write(path, changes.changed)
            engine.receive_weights(reader.SparseDiskWeightTransferUpdateInfo(number))
            host.apply(changes)
            for name, tensor in read(folder).items():
                assert torch.equal(tensor.view(torch.uint8), model.weights[name].view(torch.uint8))
            how = "a reload" if is_reload else f"a patch of {path.stat().st_size:,} bytes"
            print(f"{folder.name}: exact after {how}")


if __name__ == "__main__":
    main()
