"""A `vllm` command that runs the stand-in, with a child process as the real one has.

Its first argument is a folder. It reads how to behave from `plan.json` there, at each start, and
adds a line to `starts.jsonl`.
"""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from tests.engines.stand_ins import FakeVllm, Refused, query


class Started(FakeVllm):
    def __init__(self, folder, flags, plan):
        self.port, self.is_guarded = int(flags["--port"]), plan.get("is_guarded", True)
        self.is_dead, self.dies_in_update = False, plan.get("dies_in_update")
        super().__init__(folder, sparse="--weight-transfer-config" in flags)
        self.broken_routes = set(plan.get("broken_routes", ()))

    def authorize(self, path, authorization):
        if self.is_guarded and authorization != f"Bearer {os.environ['PULSE_P2P_ENGINE_KEY']}":
            raise Refused("Unauthorized", 401)

    def get_health(self):
        if self.is_dead:
            raise Refused("", 503)
        return {}

    @query
    def post_pause(self, mode="abort", clear_cache="true"):
        if self.dies_in_update and self.label != "default":
            self.is_dead = True
            time.sleep(600)
        return super().post_pause(mode, clear_cache)

    def post_hang(self):
        self.broken_routes = {"/weight_info"}
        return {}


def main(root, *arguments):
    plan = json.loads(Path(root, "plan.json").read_text())
    if arguments == ("--version",):
        print("INFO 01-01 0.1 of something", plan.get("release", "0.32.0"), sep="\n")
        return
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
    start = {"arguments": arguments, "environment": dict(os.environ)}
    with Path(root, "starts.jsonl").open("a") as file:
        print(json.dumps(start | {"pids": [os.getpid(), child.pid]}), file=file)
    if "last_words" in plan:
        sys.exit(plan["last_words"])
    if not plan.get("is_slow"):
        Started(arguments[1], dict(pairwise(arguments)), plan)
    time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
