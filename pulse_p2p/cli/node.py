"""Commands that run a node, and the invite that leads to one."""

from pathlib import Path
from typing import Annotated

import typer

from pulse_p2p.cli.node_options import NodeOptions, with_node_options
from pulse_p2p.cli.options import (
    DEFAULT_HOME,
    AllowCodeOption,
    DrainOption,
    HomeOption,
    HostCopyOption,
    MinIntervalOption,
    WorkOption,
    option,
)
from pulse_p2p.cli.output import note
from pulse_p2p.cli.steer import print_invitees
from pulse_p2p.common.units import parse_duration
from pulse_p2p.engines import external
from pulse_p2p.engines.choices import OnSwitch
from pulse_p2p.errors import BadInput
from pulse_p2p.store import state


@with_node_options
def node(
    options: NodeOptions,
    out: Annotated[
        Path | None, option("DIR", "Keep DIR/current at the newest version's folder.")
    ] = None,
    on_update: Annotated[
        str | None, option("COMMAND", "Run by the shell after each switch.")
    ] = None,
    on_withdraw: Annotated[
        str | None, option("COMMAND", "Run by the shell if a version is withdrawn.")
    ] = None,
    min_interval: MinIntervalOption = "0",
    allow_code: AllowCodeOption = False,
    engine: Annotated[
        str | None, option("|".join(external.names()), "Keep this engine at the newest version.")
    ] = None,
    start_engine: Annotated[
        bool, typer.Option("--start-engine", help="Start vLLM, keep it running, and stop it.")
    ] = False,
    engine_command: Annotated[
        str | None, option("PATH", "The `vllm` to start. Default: the one on the PATH.")
    ] = None,
    engine_url: Annotated[
        str | None, option("URL", "Default: its usual port on 127.0.0.1.")
    ] = None,
    engine_key: Annotated[
        str | None, option("KEY", "Its admin key; or PULSE_P2P_ENGINE_KEY.")
    ] = None,
    engine_api_key: Annotated[
        str | None, option("KEY", "Its clients' key; or PULSE_P2P_ENGINE_API_KEY.")
    ] = None,
    engine_dir: Annotated[
        Path | None, option("DIR", "Where it reads weights, without --out. Default: H/engine.")
    ] = None,
    on_switch: Annotated[
        OnSwitch, typer.Option(help="Whether requests in flight finish first, or go on after it.")
    ] = OnSwitch.DRAIN,
    drain: DrainOption = "30s",
    host_copy: HostCopyOption = None,
    work: WorkOption = False,
    max_batch: Annotated[int, option("N", "With --work: choices at once.", min=1, max=1024)] = 64,
    vllm_arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- VLLM_ARGUMENTS]", help="With --start-engine: more flags."),
    ] = None,
) -> None:
    """Follow and seed a run, until Ctrl-C or SIGTERM. Can keep a folder or an engine up to date."""
    from pulse_p2p.cli.running import running

    min_interval_s, drain_s = parse_duration(min_interval), parse_duration(drain)
    if (on_update or on_withdraw) and not (out or engine):
        flag = "--on-update" if on_update else "--on-withdraw"
        raise BadInput(f"{flag} needs --out or --engine, which make the switches")
    if (engine_url or engine_dir) and not engine:
        raise BadInput("--engine-url and --engine-dir need --engine vllm or --engine sglang")
    if work and not engine:
        raise BadInput("--work needs --engine vllm or --engine sglang; or run `serve --work`")
    if out and engine_dir:
        raise BadInput("the engine reads from --out, so leave out --engine-dir")
    if start_engine and engine != "vllm":
        raise BadInput("--start-engine needs --engine vllm")
    if start_engine and engine_api_key:
        raise BadInput("with --start-engine, give vLLM its clients' key: -- --api-key KEY")
    if (engine_command or vllm_arguments) and not start_engine:
        what = f"the argument {vllm_arguments[0]!r}" if vllm_arguments else "--engine-command"
        raise BadInput(f"{what} has a use only with --engine vllm --start-engine")
    outputs, slots = None, max_batch if work else 0
    if out or engine:
        from pulse_p2p.engines.engine import EngineSettings
        from pulse_p2p.engines.outputs import Outputs

        settings = None
        if engine:
            external.named(engine)  # an unknown one is refused before the node starts
            access = engine_url, engine_key, engine_api_key
            settings = EngineSettings(
                engine, *access, on_switch, drain_s, bool(out), host_copy, slots
            )
        root = out or engine_dir or options.home / "engine"
        outputs = Outputs(root, settings, on_update, on_withdraw, min_interval_s, allow_code)
    role = None
    if outputs and work:
        from pulse_p2p.engines.generating import EngineBackend
        from pulse_p2p.rollouts.volunteer import Volunteer

        backend = EngineBackend(options.home, lambda: outputs.engine)
        role = Volunteer(lambda: backend)
    if outputs and start_engine:
        from pulse_p2p.engines.started.launch import Launch

        asked = engine_command, vllm_arguments or [], engine_url
        outputs.launch = Launch(*asked, slots, options.home / "engine")
    with running(options, role=role) as handle:
        if outputs:
            outputs.follow(handle.home, handle.emit, lambda: handle.check(outputs.is_current))
        handle.wait_forever()


@with_node_options
def bootstrap(options: NodeOptions) -> None:
    """Introduce peers and relay for them. With --join, also seed that run."""
    from pulse_p2p.cli.running import running

    with running(options, bootstrap=True) as handle:
        handle.wait_forever()


def invite(
    home: HomeOption = DEFAULT_HOME,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Make an invite for one node, to be revocable."
        ),
    ] = None,
    expires: Annotated[
        str | None, option("DURATION", "How long it waits to be used, such as 7d.")
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="Show the named invites instead.")] = False,
) -> None:
    """Print the one string that others need to join the run."""
    from pulse_p2p.owner import guests
    from pulse_p2p.protocols.records.addresses import is_private
    from pulse_p2p.store.home import Home

    if expires is not None and name is None:
        raise BadInput("--expires needs --name, since a plain invite cannot be withdrawn")
    if list_ and name is not None:
        raise BadInput("give either --list or --name")
    store = Home(home)
    if list_:
        print_invitees(store)
        return
    if name is None:
        made = store.invite(store.index.get(state.ADDRESSES))
    else:
        made = guests.invite(store, name, None if expires is None else parse_duration(expires))
    print(made.encode())
    if not made.addresses:
        note(
            "warning: this invite has no address, so it works only through a mirror; "
            "start `pulse-p2p node` on this home, then ask again"
        )
    elif all(map(is_private, made.addresses)):
        note(
            "warning: every address in this invite is private, so it works only on this network; "
            "see `node --announce` and `pulse-p2p bootstrap`"
        )
    if made.ticket:
        note("This invite belongs to the first node that uses it. Keep this home's node running.")
    elif store.guests and made.secret and not made.common:
        note("warning: this run needs named invites; its publisher makes them with --name")
    elif made.secret:
        note("This run is private. Whoever has the invite can join it.")
