"""`serve`, and what `node` does with --out and --engine."""

import ipaddress
import logging
from contextlib import suppress
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from pulse_p2p.cli.node_options import NodeOptions, with_node_options
from pulse_p2p.errors import Unavailable
from pulse_p2p.units import parse_duration, show_bytes, show_duration

if TYPE_CHECKING:
    from pulse_p2p.cli.running import Running
    from pulse_p2p.integrations.serving.engine import EngineSettings
    from pulse_p2p.integrations.serving.follow import Target
    from pulse_p2p.protocols.records import Manifest

log = logging.getLogger(__name__)

_USUAL_STEP_S = 60
_7B_BYTES = 14 * 10**9


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


USUAL_URLS = {EngineName.VLLM: "http://127.0.0.1:8000", EngineName.SGLANG: "http://127.0.0.1:30000"}


def folder_option(help_text: str) -> object:
    return typer.Option(metavar="DIR", help=help_text, callback=_expanded)


def _expanded(path: Path | None) -> Path | None:
    return path and path.expanduser()


DrainOption = Annotated[
    str, typer.Option(metavar="DURATION", help="How long requests in flight have before a switch.")
]
MinIntervalOption = Annotated[
    str, typer.Option(metavar="DURATION", help="Switch at most this often, such as 10min.")
]
HostCopyOption = Annotated[
    Path | None, folder_option("Keep the host copy of the weights in a file here, not in memory.")
]


@with_node_options
def serve(
    options: NodeOptions,
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="The API's port; 0 picks a free one.")
    ] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The API's address.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Required of clients; or PULSE_P2P_API_KEY.")
    ] = None,
    model_name: Annotated[
        str, typer.Option(metavar="NAME", help="Shown to clients.")
    ] = "pulse-p2p",
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1. Default: the best.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="What the model computes in.")] = Dtype.AUTO,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Refuse requests once this many wait.")
    ] = 64,
    drain: DrainOption = "30s",
    min_interval: MinIntervalOption = "0",
    host_copy: HostCopyOption = None,
) -> None:
    """Follow a run, and serve its newest version through the OpenAI API."""
    from pulse_p2p.cli.running import running
    from pulse_p2p.integrations.serving.follow import Follower
    from pulse_p2p.integrations.serving.server.app import Api, listening
    from pulse_p2p.store.home import Home

    drain_s, min_interval_s = parse_duration(drain), parse_duration(min_interval)
    if not (find_spec("torch") and find_spec("transformers")):
        raise Unavailable("serve needs torch and transformers: pip install 'pulse-p2p[torch]'")
    api = Api(model_name, key=api_key, max_queue=max_queue)
    with listening(api, host, port) as url, running(options) as node:
        node.emit("api", url=url)
        if not api_key and not _is_loopback(host):
            log.warning("anyone who can reach %s may use this model; set --api-key", url)
        # The node is already downloading while these load.
        import transformers

        from pulse_p2p.integrations.serving.server.model import ServedModel

        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        home = Home(node.home)
        api.model = ServedModel(
            home, device=device, dtype=dtype.value, drain_s=drain_s, host_copy=host_copy
        )
        Follower(home, api.model, node.emit, min_interval_s=min_interval_s).run(node.check)


def follow_with_folders(
    node: "Running",
    root: Path,
    engine: "tuple[EngineName, EngineSettings] | None",
    *,
    on_update: str | None,
    min_interval_s: float,
    allow_code: bool,
) -> NoReturn:
    """Keep the folders in `root`, and the engine if there is one, at the newest version."""
    from pulse_p2p.integrations.serving.folders import Folders, claimed
    from pulse_p2p.integrations.serving.follow import Follower
    from pulse_p2p.integrations.serving.hook import run_hook
    from pulse_p2p.integrations.serving.sglang import Sglang
    from pulse_p2p.integrations.serving.vllm import Vllm
    from pulse_p2p.store.home import Home

    def hook(manifest: "Manifest") -> None:
        if on_update:
            folder = folders.path(manifest) if folders.linked() == manifest else None
            run_hook(on_update, home.path, manifest, folder)

    with claimed(root):
        home = Home(node.home)
        folders = Folders(home, root, allow_code=allow_code)
        target: Target = folders
        may_patch = False
        if engine:
            name, settings = engine
            target = (Vllm if name is EngineName.VLLM else Sglang)(home, folders, settings)
            may_patch = name is EngineName.VLLM and not settings.every_folder
        _warn_of_writes(folders.root, home.ledger.head, min_interval_s, may_patch)
        follower = Follower(home, target, node.emit, min_interval_s=min_interval_s, on_update=hook)
        follower.run(node.check)


def _warn_of_writes(
    root: Path, head: "Manifest | None", min_interval_s: float, may_patch: bool
) -> None:
    interval_s = max(min_interval_s, _USUAL_STEP_S)
    size_bytes = head.model_bytes if head else _7B_BYTES
    log.warning(
        "%seach switch writes the whole model to %s: %s a day for %s, at one switch in %s. "
        "That wears a disk; --min-interval makes it less.",
        "unless vLLM has sparse_disk on, " if may_patch else "",
        root,
        show_bytes(size_bytes * 86400 / interval_s),
        "this model" if head else "a 7B model",
        show_duration(interval_s),
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
