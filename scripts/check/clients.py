"""Run lm-eval and verifiers, unchanged, against `pulse-p2p serve` on loopback.

    python -m venv VENV && VENV/bin/pip install 'lm-eval[api,hf]' verifiers uv
    python -m scripts.check.clients VENV CHECKPOINT

lm-eval's `local-completions` is given no tokenizer, and each of its results is compared with that
of its own `hf` back end. verifiers plays an environment of two turns with a tool. Its model is a
tiny one that is trained here to call that tool, since small published models cannot.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.check.caller import train_caller
from tests.processes import serving

CAPITALS = {"France": "Paris", "Peru": "Lima", "Japan": "Tokyo", "Côte d'Ivoire": "Yamoussoukro"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run(venv: Path, root: Path, command: str, *arguments: object) -> None:
    environment = os.environ | {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",  # verifiers looks for uv there
        "PYTHONPATH": str(Path(__file__).parent),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(root / "datasets"),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    line = [venv / "bin" / command, *map(str, arguments)]
    done = subprocess.run(line, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-4000:]}")


def lm_eval_results(venv: Path, root: Path, backend: str, settings: str) -> dict[str, list[Any]]:
    flags = "--tasks", ",".join(TASKS), "--include_path", root, "--log_samples", "--device", "cpu"
    run(venv, root, "lm_eval", "--model", backend, "--model_args", settings, *flags, "-o", backend)
    results = {}
    for name in TASKS:
        (samples,) = (root / backend).rglob(f"samples_{name}_*")
        lines = samples.read_text().splitlines()
        results[name] = [each for line in lines for each in json.loads(line)["filtered_resps"]]
    return results


def check_lm_eval(venv: Path, root: Path, checkpoint: Path) -> bool:
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    (root / "capitals.json").write_text(json.dumps(rows))
    for name, settings in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": "capitals.json"}},
            "test_split": "test",
            "doc_to_text": "The capital of {{country}} is",
            "doc_to_target": "city",
        }
        (root / f"{name}.yaml").write_text(json.dumps(common | settings))
    with serving(checkpoint, "--device", "cpu", "--dtype", "float32", "--pin", 0) as server:
        settings = f"model=pulse-p2p,base_url={server.url}/completions,num_concurrent=4"
        ours = lm_eval_results(venv, root, "local-completions", settings)
    theirs = lm_eval_results(venv, root, "hf", f"pretrained={checkpoint},dtype=float32")
    pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
    gap = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
    is_same = ours["write"] == theirs["write"] and all(a[1] == b[1] for a, b in pairs)
    print(f"lm-eval: {len(pairs)} log-likelihoods are within {gap:.1e} of its hf back end's")
    print(
        f"lm-eval: its texts and greedy flags {'equal' if is_same else 'DIFFER'}: {ours['write']}"
    )
    return is_same and gap < 1e-3


def check_verifiers(venv: Path, root: Path) -> bool:
    train_caller(root / "caller")
    with serving(root / "caller", "--device", "cpu") as server:
        return play_codes(venv, root, server.url, "-m", "pulse-p2p")


def play_codes(venv: Path, root: Path, url: str, *client: str) -> bool:
    """Whether every episode of verifiers_codes.py earns its reward."""
    if not (venv / "bin" / "uv").exists():
        sys.exit(f"install uv in {venv}, or verifiers would download it from the web")
    # Without these, verifiers would use its makers' servers to infer, to run and to report.
    local = [
        *("--client.base-url", url, "--client.api-key-var", "NO_KEY"),
        *("--env.agent.runtime.type", "subprocess", "--no-push"),
    ]
    flags = [
        *("--env.agent.harness.id", "null", "--env.agent.max-turns", 4),
        *("--sampling.temperature", 0, "--sampling.max-tokens", 200, "--no-rich"),
    ]
    run(venv, root, "vf-eval", "verifiers_codes", *client, *local, *flags)
    (log,) = root.rglob("traces.jsonl")
    traces = [each for line in log.read_text().splitlines() for each in json.loads(line)["traces"]]
    rewards = [trace.get("rewards", {}).get("is_right", {}).get("score") for trace in traces]
    print(f"verifiers: rewards of {rewards}")
    if not (is_right := set(rewards) == {1}):
        print(json.dumps(traces[:1], indent=1))
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=lambda text: Path(text).absolute())
    parser.add_argument("checkpoint", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", choices=["lm-eval", "verifiers"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        passed = [
            options.only == "verifiers"
            or check_lm_eval(options.venv, Path(root), options.checkpoint),
            options.only == "lm-eval" or check_verifiers(options.venv, Path(root)),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
