"""The gateway command, and the one that lets a gateway run on another machine."""

import gc
from contextlib import closing
from typing import Annotated, Literal

import typer

from pulse_p2p.cli.node_options import NodeOptions, with_node_options
from pulse_p2p.cli.options import (
    DEFAULT_HOME,
    ApiKeyOption,
    HomeOption,
    HostOption,
    ModelNameOption,
    PortOption,
    option,
)
from pulse_p2p.cli.output import note
from pulse_p2p.common.units import parse_duration


@with_node_options
def gateway(
    options: NodeOptions,
    port: PortOption = 8000,
    host: HostOption = "127.0.0.1",
    api_key: ApiKeyOption = None,
    model_name: ModelNameOption = "pulse-p2p",
    check: Annotated[
        float, option("SHARE", "Check this share of replies; 0 for none.", min=0, max=1)
    ] = 0.1,
    device: Annotated[
        list[str] | None,
        option("NAME", "For checks; repeatable. Default: a GPU with room, or cpu."),
    ] = None,
    max_lag: Annotated[int, option("N", "Use volunteers at most N versions behind.", min=0)] = 2,
    max_wait: Annotated[str, option("DURATION", "How long to wait for such a volunteer.")] = "60s",
    max_queue: Annotated[int, option("N", "Refuse requests once this many wait.", min=1)] = 4096,
    named_only: Annotated[
        bool, typer.Option("--named-only", help="Give work only to nodes with a named invite.")
    ] = False,
    engines: Annotated[
        Literal["any", "named", "none"],
        typer.Option(help="Who may answer with vLLM or SGLang, whose checks are weaker."),
    ] = "named",
    precision: Annotated[
        Literal["full", "8bit"],
        typer.Option(help="With 8bit, also take rollouts from 8-bit copies of the model."),
    ] = "full",
) -> None:
    """Offer the OpenAI API, and have the run's volunteers answer it."""
    from pulse_p2p.cli.running import running
    from pulse_p2p.rollouts.gateway.service import Gateway
    from pulse_p2p.rollouts.gateway.settings import GatewaySettings
    from pulse_p2p.weights.precision import Precision

    api, limits = (host, port, api_key, model_name), (max_lag, parse_duration(max_wait), max_queue)
    settings = GatewaySettings(
        *api, check, *limits, device, named_only, engines, Precision(precision)
    )
    if check:
        options.every = 1  # a reply may name any version
    with (
        closing(Gateway(options.home, settings)) as service,
        running(options, role=service) as node,
    ):
        # Each token is several short-lived objects, and looking for cycles took half the time.
        gc.freeze()
        gc.set_threshold(50_000)
        node.emit("api", url=service.url)
        node.wait_forever()


def delegate(
    peer_id: Annotated[
        str, typer.Argument(metavar="PEER_ID", help="The gateway's, or 'none' to stop all work.")
    ],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Make another machine the run's gateway. It replaces any other."""
    from pulse_p2p.node import status
    from pulse_p2p.owner import grants
    from pulse_p2p.protocols.records.addresses import key_of_peer
    from pulse_p2p.store.home import Home

    name = peer_id.strip()
    grants.delegate(Home(home), None if name.lower() == "none" else key_of_peer(name))
    if not status.is_running(home):
        note("Volunteers will hear of this once a node runs on this home.")
