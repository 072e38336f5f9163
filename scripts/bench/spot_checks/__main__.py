"""How soon spot checks catch each kind of cheat. `honest`, `cost` and `selection` measure the rest.

    python -m scripts.bench.spot_checks FOLDER

A cheat's replies are all checked, in turn. Once it is dropped it comes back under a new name, so no
reply is in two trials. The replies are kept in FOLDER, so a second run only repeats the checking.
"""

import argparse
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.choices import Backend
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply
from scripts.bench.spot_checks.cheats import CHEATS, Bench, Cheat, Row
from scripts.bench.spot_checks.runs import SMALL, kept, rules_id
from tests.rollouts.checks.replies import pieces

_TRIALS = 3
_names = map(str, count())


class Trial(NamedTuple):
    replies: int
    tokens: int
    fault: str | None  # None if the replies ran out


def trials(
    verifier: Verifier, replies: Iterable[tuple[Completion, list[Event]]], *, is_seeded: bool
) -> list[Trial]:
    found, trial, name = [], Trial(0, 0, None), next(_names)
    for request, events in replies:
        (verdict,) = verifier.check([Reply(name, request, events, is_seeded)])
        trial = Trial(trial.replies + 1, trial.tokens + len(pieces(events)), verdict.fault)
        if trial.fault:
            found.append(trial)
            trial, name = Trial(0, 0, None), next(_names)
            if len(found) == _TRIALS:
                break
    return [*found, trial] if trial.replies else found


def cells(verifier: Verifier, bench: Bench, cheat: Cheat, row: Row) -> list[str]:
    noise, honest = verifier.judge.noises[row.claims], CHEATS[row.claims != "full"]
    for request, events in bench.replies(honest, honest.rows[0]):
        if not noise.is_due:
            break
        verifier.check([Reply("first", request, events, is_seeded=True)])
    seeded = trials(verifier, bench.replies(cheat, row), is_seeded=True)
    if not any("sampler" in (trial.fault or "") for trial in seeded):  # the one test that differs
        return [shown(seeded), "the same"]
    return [shown(seeded), shown(trials(verifier, bench.replies(cheat, row), is_seeded=False))]


def shown(found: list[Trial]) -> str:
    each = (f"{'' if t.fault else 'not in '}{t.replies} ({t.tokens:,})" for t in found)
    return ", ".join(each)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="use another for each model")
    add("--model", default=SMALL, help="a folder or a model id")
    add("--other", default="HuggingFaceTB/SmolLM2-135M", help="the model that one cheat runs")
    add("--backend", type=Backend, default=Backend.LLAMA_CPP, help="that the volunteers use")
    add("--only", default="", metavar="TEXT", help="the cheats with this in their name")
    options = parser.parse_args()
    bench = Bench(options.folder, options.model, options.other, options.backend)
    verifier = Verifier(bench.home, ["cpu"], max_lag=2)
    print("| The volunteer | Replies (tokens) until it is dropped | As an engine |\n|---|---|---|")
    for cheat in CHEATS:
        for row in (row for row in cheat.rows if options.only in row.name):
            path = options.folder / rules_id() / row.name
            found = kept(path, list[str], partial(cells, verifier, bench, cheat, row))
            print(f"| {' | '.join([row.name, *found])} |", flush=True)


if __name__ == "__main__":
    main()
