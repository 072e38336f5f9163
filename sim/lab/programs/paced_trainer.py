"""HOME SCENARIO [KEY=VALUE...]: a trainer on the real `Rollouts`, whose steps only take time.

It publishes version 0, says `ready`, and waits for {"url": ...}, the gateway's. It says `step` for
each batch that it takes.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

from pulse_p2p.rollouts.client.rollouts import Rollouts
from pulse_p2p.store.home import Home

from ..setup import load_with
from ..trainer import Trainer


def main(home: str, name: str, *changes: str) -> None:
    scenario = load_with(name, changes, {})
    training = scenario.training
    assert training
    (trainer := Trainer(scenario, Home.create(Path(home), []))).publish()
    print('{"event": "ready"}', flush=True)
    url, prompts = json.loads(input())["url"], itertools.repeat([1] * training.prompt_tokens)
    fields: dict[str, Any] = {"n": training.choices, "max_tokens": training.max_tokens}
    with Rollouts(url, max_staleness=training.max_staleness, **fields) as rollouts:
        batches = itertools.islice(rollouts.batches(prompts, training.batch), training.steps)
        for step, groups in enumerate(batches):
            took_at = time.time()
            event = {"event": "step", "step": step, "time": took_at, **rollouts.stats()}
            event["staleness"] = [step - group.version for group in groups]
            print(json.dumps(event), flush=True)
            time.sleep(scenario.interval)
            trainer.publish()
    input()


if __name__ == "__main__":
    main(*sys.argv[1:])
