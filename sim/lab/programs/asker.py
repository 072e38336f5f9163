"""Asks the server at URL for one token whenever it reads a line, and prints what answered."""

import json
import sys
import time

import httpx

with httpx.Client(base_url=sys.argv[1], timeout=None, trust_env=False) as client:
    for _ in sys.stdin:
        request = {"model": "pulse-p2p", "prompt": [1], "max_tokens": 1}
        reply = client.post("completions", json=request).raise_for_status().json()
        facts = {"version": reply["version"], "weights_id": reply["system_fingerprint"]}
        print(json.dumps({"event": "replied", "time": time.time(), **facts}), flush=True)
