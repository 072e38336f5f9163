"""Installs and starts pulse-p2p as the README, the Dockerfile and the units say, on a clean Debian.

    sudo python -m scripts.check.deploy [volunteer] [image] [--cache DIR]

It needs debootstrap, and downloads Debian's packages and Python's. No root gets a compiler.

volunteer   runs the README's command as an ordinary user, and gets a rollout through a gateway.
image       follows node/Dockerfile, and starts its command as process 1. Then, on the same
            installation, it verifies each systemd unit and runs its command line on a private run.

Neither Docker nor systemd runs. For a unit, the script makes the folders and the credential as
systemd would, under a user with no name and on a read-only system. It applies no other sandboxing.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from configparser import ConfigParser
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil

from pulse_p2p.store.home import Home
from scripts.check.clean_root import PATH, Root, build, mount
from sim.lab.namespaces import Namespace, Process
from tests.checkpoints import contents
from tests.processes import COMMAND, LOOPBACK
from tests.runs import Run

REPOSITORY = Path(__file__).parents[2]
PATIENCE_S, INSTALL_S = 300, 1800
DYNAMIC_USER = 61184  # the first id of systemd's range
APT = "apt-get update && apt-get install -y --no-install-recommends"


def clone(target: Path) -> Path:
    """The files that git tracks, as they are now."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=REPOSITORY, text=True).split():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, target / name)
    return target


def volunteer(cache: Path, folder: Path, stack: ExitStack) -> None:
    from tests.model.models import Training, byte_tokenizer, tiny

    def start(name: str, command: list[object]) -> Process:
        return stack.enter_context(closing(Process(command, folder / name, {})))

    root = Root("bookworm", cache, folder)
    clone(root / "home/ann")
    root.shell(f"{APT} ca-certificates python3-venv && useradd ann && chown -R ann /home/ann")
    root.user, root.folder = "ann", "/home/ann"
    assert not root.has_compiler()

    training = Training(folder, tiny(), byte_tokenizer())
    training.publish()
    flags = ["--json", "--port", 0, "--check", 0, "--listen", LOOPBACK, "--home", training.home]
    gateway = start("gateway", [*COMMAND, "gateway", *flags])
    invite, url = gateway.wait_for("ready", PATIENCE_S), gateway.wait_for("api", PATIENCE_S)["url"]
    line = re.search(r"scripts/volunteer --join INVITE", (REPOSITORY / "README.md").read_text())[0]
    words = line.replace("INVITE", invite["invite"]).split()
    quiet = {"PULSE_P2P_JSON": "1", "PULSE_P2P_LISTEN": "none", "PULSE_P2P_PORT": "0"}
    ann = start("ann", root.command(*words, online=True, HOME=root.folder, **quiet))
    ann.wait_for("serving", INSTALL_S, version=0)
    training.publish()
    ann.wait_for("serving", PATIENCE_S, version=1)
    request = {"prompt": "2 + 2 =", "min_version": 1}
    reply = httpx.post(httpx.URL(url).join("/v1/completions"), json=request, timeout=PATIENCE_S)
    assert reply.raise_for_status().json()["worker"] == ann.find("ready")["peer_id"]
    print(f"ok: `{line}` installed itself, applied a patch and answered the gateway")


def image(cache: Path, folder: Path, stack: ExitStack) -> None:
    context = clone(folder / "context")
    root, command = build(context / "node/Dockerfile", context, cache, folder)
    assert not root.has_compiler()

    place, run = Namespace(stack), Run(folder, private=True)
    place.batch("ip", "link set lo up")
    run.publish(2)
    publisher = place.start(stack, run.path, [*COMMAND, "node", "--json", "--home", run.path])
    invite = Home(run.path).invite(publisher.wait_for("ready", PATIENCE_S)["addresses"]).encode()

    def run_to_version_1(name: str, inside: list[str]) -> None:
        """As process 1, which gets only the signals that it handles."""
        alone = ["unshare", "--pid", "--kill-child", *inside]
        node = place.start(stack, folder / name, alone)
        node.wait_for("held", PATIENCE_S, version=1)
        psutil.Process(node._child.pid).children()[0].terminate()
        assert node._child.wait(PATIENCE_S) == 0

    run_to_version_1("image", root.command(*command, PULSE_P2P_JOIN=invite, PULSE_P2P_JSON="1"))
    subprocess.run(root.command(command[0], "checkout", "-o", "model"), check=True)
    assert contents(root / root.folder / "model") == contents(run.folders[1])
    print("ok: the image's command fetched version 1, stopped on SIGTERM, and checked it out")

    root.user, root.folder, root.variables = "root", "/", {"PATH": PATH}
    root.shell(f"{APT} systemd")
    (settings := root / "etc/pulse-p2p").mkdir()
    shutil.copy(context / "node/volunteer.toml", settings / "node.toml")
    seeding = (context / "node/bootstrap.toml").read_text().replace("# join =", "join =")
    (settings / "bootstrap.toml").write_text(seeding)
    (settings / "invite").touch(0o600)
    (settings / "invite").write_text(invite + "\n")
    for unit in sorted(context.glob("node/*.service")):
        inside, home = prepare(unit, root)
        read_only = f'mount -o remount,bind,ro {root.path} && exec "$@"'
        run_to_version_1(unit.stem, ["unshare", "--mount", "sh", "-c", read_only, "-", *inside])
        run.assert_exact(home)
        print(f"ok: {unit.name} is valid, and its command fetched version 1 byte for byte")


def prepare(unit: Path, root: Root) -> tuple[list[str], Path]:
    """Does what systemd would before it starts a unit. Returns the command, and its home."""
    text = unit.read_text().replace("#LoadCredential", "LoadCredential")
    (root / "etc/systemd/system" / unit.name).write_text(text)
    root.user = "root"
    verify = root.command("systemd-analyze", "verify", "--recursive-errors=no", unit.name)
    subprocess.run(verify, check=True)

    credentials = f"/run/credentials/{unit.name}"
    specifiers = {"%S": "/var/lib", "%C": "/var/cache", "${CREDENTIALS_DIRECTORY}": credentials}
    for name, path in specifiers.items():
        text = text.replace(name, path)
    (parser := ConfigParser(interpolation=None)).read_string(text)
    service = parser["Service"]
    home = root / "var/lib" / service["StateDirectory"]
    for path in (home, root / "var/cache" / service["CacheDirectory"], root / credentials):
        path.parent.mkdir(exist_ok=True)
        path.mkdir(0o700)
        os.chown(path, DYNAMIC_USER, DYNAMIC_USER)
        mount("--bind", path, path)  # so that it stays writable
    name, source = service["LoadCredential"].split(":")
    os.chown(shutil.copy(root / source, root / credentials / name), DYNAMIC_USER, DYNAMIC_USER)
    root.user = f"{DYNAMIC_USER}:{DYNAMIC_USER}"
    variables = dict([service["Environment"].split("=")], PULSE_P2P_JSON="1")
    return root.command(*shlex.split(service["ExecStart"]), **variables), home


def main() -> None:
    checks = {"volunteer": volunteer, "image": image}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", metavar="volunteer|image", default=list(checks))
    parser.add_argument("--cache", type=Path, help="Keep debootstrap's systems here.")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (scratch := options.inside):
        # The mounts and processes end with their namespaces, before the folder is deleted.
        with tempfile.TemporaryDirectory() as folder:
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside", folder]
            alone = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
            sys.exit(subprocess.call([*alone, *again]))
    for name in options.checks:
        with ExitStack() as stack:
            checks[name]((options.cache or scratch).resolve(), scratch / name, stack)


if __name__ == "__main__":
    main()
