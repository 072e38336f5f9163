"""Run the clients of verifiers, prime-rl, SkyRL and slime against a real gateway and `serve`.

    python -m venv VENV
    VENV/bin/pip install verifiers==0.4.0 uv torch transformers ray
    VENV/bin/pip install cloudpathlib orjson pybase64 pylatexenc
    python -m scripts.check.rl_clients VENV [--prime-rl DIR] [--skyrl DIR] [--slime DIR]

Each DIR is a checkout. None of their trainers runs on a CPU, so rl_calls.py makes each one's calls
through its own client, and writes its checkpoints as it would, for `publish --watch`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from scripts.check.caller import train_caller
from scripts.check.clients import play_codes
from tests.processes import COMMAND, LONG_PATIENCE_S, NodeProcess, cli

_HERE = Path(__file__).parent
_SOURCES = {"prime_rl": ["src", "packages/prime-rl-configs/src"], "skyrl": ["."], "slime": ["."]}


def call(venv: Path, root: Path, client: str, sources: list[Path], urls: list[str]) -> bool:
    watch = "publish", "--watch", root / client, "--config", root / "caller", "--home", root / "run"
    paths = os.pathsep.join(map(str, sources))
    with subprocess.Popen([*COMMAND, *watch], stdout=subprocess.DEVNULL) as watcher:
        try:
            done = subprocess.run(
                [venv / "bin/python", "-P", _HERE / "rl_calls.py", client, *urls],
                cwd=root,
                env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
                timeout=LONG_PATIENCE_S,
            )
        finally:
            watcher.terminate()
    return done.returncode == 0


def check(root: Path, options: argparse.Namespace, stack: ExitStack) -> dict[str, bool]:
    train_caller(root / "caller")
    cli("init", "--home", root / "run")
    cli("publish", root / "caller", "--home", root / "run")
    serving = "--port", 0, "--model-name", "caller"
    flags = *serving, "--check", 1, "--max-lag", 0
    gateway = stack.enter_context(closing(NodeProcess(root / "run", *flags, command="gateway")))
    flags = *serving, "--join", gateway.invite, "--work"
    volunteer = stack.enter_context(closing(NodeProcess(root / "ann", *flags, command="serve")))
    volunteer.wait_for("serving", LONG_PATIENCE_S)

    renderer = json.dumps({"name": "default", "tool_parser": "qwen3"})
    training = "--client.type", "train", "--client.renderer", renderer, "-m", "caller"
    passed = {"verifiers' episodes": play_codes(options.venv, root, gateway.url, *training)}
    urls = [gateway.url, volunteer.url]
    passed["verifiers"] = call(options.venv, root, "verifiers", [], urls)
    for client, folders in _SOURCES.items():
        if checkout := getattr(options, client):
            sources = [checkout / each for each in folders]
            passed[client] = call(options.venv, root, client, sources, urls)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("venv", "--prime-rl", "--skyrl", "--slime"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        passed = check(Path(folder), options, stack)
    for what, is_right in passed.items():
        print("ok  " if is_right else "FAIL", what)
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
