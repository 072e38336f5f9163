"""The simulator's command."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pulse_p2p.cli.options import JsonOption, option
from pulse_p2p.cli.output import note, print_json, print_table, showing_progress
from pulse_p2p.errors import BadInput, Unavailable, printable


def sim(
    scenario: Annotated[
        str | None,
        typer.Argument(help="A TOML file or a preset. Leave it out to list the presets."),
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="How many, besides the publisher.")] = None,
    patch: Annotated[str | None, option("SIZE", "Such as 30MB.")] = None,
    loss: Annotated[str | None, option("SHARE", "Such as 1%.")] = None,
    rtt: Annotated[str | None, option("TIME", "100ms, or 20-200ms.")] = None,
    up: Annotated[str | None, option("RATE", "Every node's: 20Mb/s.")] = None,
    down: Annotated[str | None, option("RATE", "Every node's.")] = None,
    tcp: Annotated[str | None, option("cubic|bbr|reno", "The TCP model; cubic unless set.")] = None,
    line: Annotated[
        str | None, option("KIND", "Every node's: cable, fibre, dsl, mobile or satellite.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace any other key.")
    ] = None,
    home: Annotated[
        Path | None, option("H", "Take the sizes from this run's newest patches.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="How many to run, from --seed.")] = 1,
    sweep: Annotated[str | None, option("KEY=A,B,...", "Such as loss=0%,1%,5%.")] = None,
    least: Annotated[
        str | None,
        option(
            "KEY",
            "Find the least publisher.up, up, down or interval that keeps up, "
            "or the least nodes that keep the trainer fed.",
        ),
    ] = None,
    report: Annotated[Path | None, option("FILE", "Write an HTML report.", dir_okay=False)] = None,
    json: JsonOption = False,
) -> None:
    """Simulate a swarm on slow, lossy links, and its training."""
    from pulse_p2p.sim import study, tables
    from pulse_p2p.sim.scenario import load, presets

    if scenario is None:
        print_table([(name, load(name).about) for name in presets()])
        return
    if report and not find_spec("matplotlib"):
        raise Unavailable("--report needs matplotlib: pip install 'pulse-p2p[plots]'")
    if report and not report.parent.is_dir():
        raise BadInput(f"there is no folder {report.parent} for the report")
    flags = {"nodes": nodes, "patch": patch, "loss": loss, "rtt": rtt, "tcp": tcp}
    flags |= {"kind": line, "up": up, "down": down}
    overrides = study.sizes_from_home(home) if home else {}
    overrides |= {key: value for key, value in flags.items() if value is not None}
    overrides |= dict(map(study.assignment, settings or ()))
    if least and sweep:
        raise BadInput("give either --least or --sweep")
    with showing_progress():
        if least:
            found = study.search(scenario, overrides, range(seed, seed + seeds), least)
        else:
            found = study.study(scenario, overrides, range(seed, seed + seeds), sweep)
    if json:
        print_json(found.as_json())
    else:
        print(printable(f"{found.name}: {tables.conditions(found)}"))
        for table in (*tables.tables(found), *tables.training(found)):
            print(f"\n{printable(table.title)}")
            print_table(table.rows)
        print(f"\n{printable(tables.conclusion(found))}")
    for warning in tables.warnings(found):
        note(warning)
    if report:
        from pulse_p2p.sim.report import render

        report.write_text(render(found), encoding="utf-8")
