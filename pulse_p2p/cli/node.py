"""Commands that run a node, and the invite that leads to one."""

from pulse_p2p.cli.node_options import NodeOptions, with_node_options
from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption
from pulse_p2p.cli.output import note


@with_node_options
def node(options: NodeOptions) -> None:
    """Follow and seed a run, until Ctrl-C or SIGTERM."""
    from pulse_p2p.cli.running import running

    with running(options) as handle:
        handle.wait_forever()


@with_node_options
def bootstrap(options: NodeOptions) -> None:
    """Introduce peers and relay for them. With --join, also seed that run."""
    from pulse_p2p.cli.running import running

    with running(options, bootstrap=True) as handle:
        handle.wait_forever()


def invite(home: HomeOption = DEFAULT_HOME) -> None:
    """Print the one string that others need to join the run."""
    from pulse_p2p.net.addresses import is_private
    from pulse_p2p.store.home import Home

    store = Home(home)
    made = store.invite(store.index.get("addresses", []))
    print(made.encode())
    if not made.addresses:
        note(
            "warning: this invite has no address, so it works only with --mirror; "
            "start `pulse-p2p node` on this home, then ask again"
        )
    elif all(map(is_private, made.addresses)):
        note(
            "warning: every address in this invite is private, so it works only on this network; "
            "see `node --announce` and `pulse-p2p bootstrap`"
        )
    if made.secret:
        note("This run is private. Whoever has the invite can join it.")
