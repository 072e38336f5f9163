"""The serve command."""

import logging
import threading
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pulse_p2p.cli.node_options import NodeOptions, with_node_options
from pulse_p2p.cli.options import (
    ApiKeyOption,
    DrainOption,
    HostCopyOption,
    HostOption,
    MinIntervalOption,
    ModelNameOption,
    WorkOption,
    option,
    parse_option,
)
from pulse_p2p.common.releases import require_supported
from pulse_p2p.common.units import parse_bytes, parse_duration
from pulse_p2p.engines.choices import Backend, OnSwitch
from pulse_p2p.errors import Unavailable

log = logging.getLogger(__name__)


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class PrecisionChoice(StrEnum):
    AUTO = "auto"
    FULL = "full"
    EIGHT_BIT = "8bit"


MaxMemoryOption = Annotated[
    str | None, option("SIZE", "Cap the server's memory, and that on its GPU, or 'none'.")
]


def memory_cap(home: Path, text: str | None) -> int | None:
    """What `--max-memory` says, or else what the home remembers."""
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.state import MAX_MEMORY

    if text is None and Home.has_run(home):
        return Home(home).index.get(MAX_MEMORY)
    return parse_option("max-memory", text, parse_bytes)


@with_node_options
def serve(
    options: NodeOptions,
    port: Annotated[
        int | None,
        option(
            "P", "The API's port. Default: 8000, or a free one if that is taken.", min=0, max=65535
        ),
    ] = None,
    host: HostOption = "127.0.0.1",
    api_key: ApiKeyOption = None,
    model_name: ModelNameOption = "pulse-p2p",
    backend: Annotated[
        Backend, typer.Option(help="auto takes llama.cpp if it is installed and has the model.")
    ] = Backend.AUTO,
    precision: Annotated[
        PrecisionChoice, typer.Option(help="auto takes 8 bits if the full model does not fit.")
    ] = PrecisionChoice.AUTO,
    max_memory: MaxMemoryOption = None,
    device: Annotated[
        str | None, option("NAME", "Such as cpu or cuda:1. Default: the best.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="What the model computes in.")] = Dtype.AUTO,
    max_batch: Annotated[
        int, option("N", "Generate this many choices at once.", min=1, max=1024)
    ] = 32,
    max_queue: Annotated[int, option("N", "Refuse requests once this many wait.", min=0)] = 64,
    on_switch: Annotated[
        OnSwitch,
        typer.Option(help="Whether direct requests finish before a switch, or go on after it."),
    ] = OnSwitch.DRAIN,
    drain: DrainOption = "30s",
    pin: Annotated[int | None, option("VERSION", "Serve only this version.", min=0)] = None,
    min_interval: MinIntervalOption = "0",
    host_copy: HostCopyOption = None,
    work: WorkOption = False,
) -> None:
    """Serve a run's newest version through the OpenAI API."""
    from pulse_p2p.api import asgi
    from pulse_p2p.api.app import Api
    from pulse_p2p.api.backend import VolunteerBackend
    from pulse_p2p.cli.running import running
    from pulse_p2p.engines.builtin.sizing.machine import has_torch, load_libraries
    from pulse_p2p.engines.builtin.sizing.plan import Wishes
    from pulse_p2p.engines.builtin.sizing.planner import Planner
    from pulse_p2p.model.follow import Follower
    from pulse_p2p.node import status
    from pulse_p2p.rollouts.volunteer import Volunteer
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.state import MAX_MEMORY
    from pulse_p2p.weights.precision import Precision

    drain_s, min_interval_s = parse_duration(drain), parse_duration(min_interval)
    if not has_torch():
        raise Unavailable("serve needs torch and transformers: pip install 'pulse-p2p[torch]'")
    require_supported("transformers")
    if pin is not None:
        options.every = 1  # or a span could pass over that version
    wishes = Wishes(
        backend,
        None if precision is PrecisionChoice.AUTO else Precision(precision),
        device,
        dtype.value,
        memory_cap(options.home, max_memory),
        max_batch,
    )
    api = Api(model_name, key=api_key, max_requests=max_batch + max_queue)
    model: VolunteerBackend | None = None
    role = Volunteer(lambda: model) if work else None
    may_fetch = threading.Event()
    if Home.has_run(options.home) and Home(options.home).newest_held():
        may_fetch.set()
    with (
        asgi.listening(api.app, host, port) as url,
        running(options, role=role, wants_weights=may_fetch.is_set) as node,
    ):
        node.emit("api", url=f"{url}/v1")
        if not api_key and not asgi.is_loopback(host):
            log.warning("anyone who can reach %s may use this model; set --api-key", url)
        load_libraries()  # while the node fetches the model's outline
        planner = Planner(home := Home(node.home), wishes, host_copy)
        with status.reporting(home.path, "memory", planner.section):
            planner.first(node.check, works=work)
            may_fetch.set()
            if max_memory is not None:  # only now, so that a cap that was refused is forgotten
                home.index.set(MAX_MEMORY(wishes.max_bytes))
            import transformers

            from pulse_p2p.engines.builtin.server import ServedModel

            transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
            api.backend = model = ServedModel(
                home,
                device="cpu",  # until it is planned, since naming no device would open a GPU
                dtype=dtype.value,
                planner=planner,
                max_batch=max_batch,
                keeps_requests=on_switch is OnSwitch.CONTINUE,
                drain_s=drain_s,
            )
            follower = Follower(
                home,
                model,
                node.emit,
                pin=pin,
                min_interval_s=min_interval_s,
                release=model.release,
            )
            with closing(model), status.reporting(home.path, "serving", model.counts.section):
                follower.run(node.check, model.decode_ahead)
