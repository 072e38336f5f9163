"""varying_rates.py FILE: changes routers' rate limits, step by step, for ever.

FILE is a JSON list with an object for each queue: the `tc` to run, its `commands` for one period of
the pattern, and `step_s`.
"""

import heapq
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def main(file: str) -> None:
    queues = json.loads(Path(file).read_text())
    with suppress(PermissionError):  # the children inherit this
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    tcs = [subprocess.Popen(queue["tc"], stdin=subprocess.PIPE, bufsize=0) for queue in queues]
    print('{"event": "ready"}', flush=True)
    due = [(time.monotonic(), number, 0) for number in range(len(queues))]
    while True:
        at, number, step = due[0]
        time.sleep(max(at - time.monotonic(), 0))
        commands, pipe = queues[number]["commands"], tcs[number].stdin
        if pipe and (command := commands[step % len(commands)]):
            pipe.write(f"{command}\n".encode())
        heapq.heapreplace(due, (at + queues[number]["step_s"], number, step + 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
