"""Finds the `vllm` command, and chooses the flags and the environment that its release needs.

vLLM usually has a Python environment of its own, in which pulse-p2p is not installed. So we put on
its path a folder that holds only a link to this package, and none of our libraries hides its own.
"""

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import httpx

from pulse_p2p.common.disk import make_folder
from pulse_p2p.engines import plugins
from pulse_p2p.engines.plugins import orders
from pulse_p2p.engines.started.process import Process
from pulse_p2p.errors import BadInput, Unavailable

HOST = "127.0.0.1"
_PACKAGE = Path(__file__).parents[2]
_OLDEST = 0, 32  # whose two model runners both take a logits processor
_FIRST_WITH_SPARSE_DISK = 0, 35
_VERSION_TIMEOUT_S = 300.0  # it imports torch first, perhaps from a slow disk

_FORCED = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_USE_RUST_FRONTEND": "0",  # that one would not load our guard
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",  # or a run's config could name something to download
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Its processes talk to each other on loopback, and it asks no outside host for its own address.
_USUAL = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_ON_LOOPBACK = f"it stays on loopback, and --engine-url http://{HOST}:PORT chooses the port"
_REFUSED = {
    **dict.fromkeys(("--host", "--port", "--uds", "--grpc"), _ON_LOOPBACK),
    "--trust-remote-code": "code from a run is never run",
    "--model": "the model is the run's",
    "--config": "give its settings as arguments",
}
_REFUSED_FOR_WORK = {
    **dict.fromkeys(
        (
            *("--logits-processors", "--logprobs-mode", "--max-logprobs", "--generation-config"),
            *("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens"),
        ),
        "with --work, our own sampler draws each token",
    ),
    "--api-key": "with --work, it answers only the node",
}


class Launch:
    """Making one refuses what could never start, so make it before anything is downloaded.

    The first three parameters are the user's. `slots` is how many choices vLLM makes at once for a
    gateway, if any. `folder` gets its log, and the link to this package.
    """

    def __init__(
        self,
        command: str | None,
        arguments: Sequence[str],
        url: str | None,
        slots: int,
        folder: Path,
    ) -> None:
        _refuse(arguments, _REFUSED | (_REFUSED_FOR_WORK if slots else {}))
        self._command, self._arguments, self._slots = _find(command), arguments, slots
        self.log, self._imports = folder.absolute() / "vllm.log", folder.absolute() / ".imports"
        self._port, self._may_move = _port_in(url) if url else 0, not url
        self._release = self._ask_release()

    @property
    def url(self) -> str:
        """Where it was last started."""
        return f"http://{HOST}:{self._port}"

    @property
    def has_sparse_disk(self) -> bool:
        return self._release >= _FIRST_WITH_SPARSE_DISK

    def start(self, model: Path, key: str, *, is_sparse: bool) -> Process:
        self._port = self._free_port()
        make_folder(self.log.parent)
        self._imports.mkdir(exist_ok=True)
        (link := self._imports / _PACKAGE.name).unlink(missing_ok=True)
        link.symlink_to(_PACKAGE)
        # The last of two flags counts, so the user can change the first of these but not the rest.
        flags = [*self._usual_flags(is_sparse), *self._arguments, *self._forced_flags()]
        environment = self._environment() | {plugins.KEY_VARIABLE: key}
        return Process([self._command, "serve", str(model), *flags], environment, self.log)

    def _free_port(self) -> int:
        """A restart keeps the port if it can, for the sake of the engine's other clients."""
        for port in (self._port, 0) if self._may_move else (self._port,):
            with suppress(OSError), socket.create_server((HOST, port)) as probe:
                return int(probe.getsockname()[1])
        raise Unavailable(f"port {self._port} is taken")

    def _usual_flags(self, is_sparse: bool) -> list[str]:
        flags = ["--served-model-name", "pulse-p2p", "--disable-uvicorn-access-log"]
        flags += ["--max-model-len", "auto"]  # few home cards have room for a whole context
        if self._slots:
            flags += ["--max-num-seqs", str(self._slots)]
        if is_sparse:
            flags += ["--weight-transfer-config", json.dumps({"backend": "sparse_disk"})]
        return flags

    def _forced_flags(self) -> list[str]:
        flags = ["--host", HOST, "--port", str(self._port), "--no-trust-remote-code"]
        if not self._slots:
            return [*flags, "--middleware", plugins.SHARED_GUARD]
        # Other clients would be given logits in place of logprobs, so there must be none.
        flags += ["--middleware", plugins.GUARD, "--logits-processors", plugins.PROCESSOR]
        flags += ["--logprobs-mode", orders.LOGPROBS_MODE]
        flags += ["--max-logprobs", str(orders.MAX_LOGPROBS)]
        return [*flags, "--generation-config", "vllm"]  # or the model's files could cap a reply

    def _environment(self) -> dict[str, str]:
        environment = _USUAL | dict(os.environ) | _FORCED
        if self._slots:
            environment.pop("VLLM_API_KEY", None)
        # It compiles kernels with programs that are installed beside it, such as ninja.
        for name, first in ("PYTHONPATH", self._imports), ("PATH", Path(self._command).parent):
            environment[name] = os.pathsep.join(filter(None, (str(first), environment.get(name))))
        return environment

    def _ask_release(self) -> tuple[int, int]:
        what = f"`{self._command} --version`"
        asked = Process([self._command, "--version"], self._environment(), Path(os.devnull))
        with closing(asked):
            if (status := asked.wait(_VERSION_TIMEOUT_S)) is None:
                raise Unavailable(f"{what} did not answer in time")
            if status:
                raise Unavailable(f"{what} failed: {asked.cause()}")
        found = [each for line in asked.lines if (each := re.fullmatch(r"(\d+)\.(\d+)\S*", line))]
        if not found:
            raise BadInput(f"{what} printed no release; name vLLM's command with --engine-command")
        if (release := (int(found[-1][1]), int(found[-1][2]))) < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise Unavailable(f"--start-engine needs vLLM {oldest} or later, not {found[-1][0]}")
        return release


def _find(command: str | None) -> str:
    """Our own environment may not be on the PATH, and is tried last."""
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not (found := shutil.which(command or "vllm", path=folders)):
        raise Unavailable(
            f"cannot find the command {command or 'vllm'}; install vLLM, in any environment, "
            "and name it with --engine-command ENVIRONMENT/bin/vllm"
        )
    return str(Path(found).absolute())


def _port_in(url: str) -> int:
    given = httpx.URL(url)
    is_local = given.scheme == "http" and given.host in (HOST, "localhost")
    if not (is_local and given.port and given.port < 2**16):
        raise BadInput(f"with --start-engine, write --engine-url like http://{HOST}:8000")
    return given.port


def _refuse(arguments: Sequence[str], reasons: dict[str, str]) -> None:
    """vLLM also takes a flag with underscores, and with `=` or `.` and a value after it."""
    if arguments and not arguments[0].startswith("-"):
        raise BadInput(f"{arguments[0]!r} is not a flag of vLLM's; the model is the run's")
    for argument in arguments:
        if reason := reasons.get(flag := re.split("[=.]", argument)[0].replace("_", "-")):
            raise BadInput(f"leave out vLLM's {flag}: {reason}")
