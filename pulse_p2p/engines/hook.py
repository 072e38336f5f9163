"""The volunteer's own commands, run after a switch or a withdrawal.

Facts reach them only as environment variables, so nothing that a publisher wrote meets the shell.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from pulse_p2p.common.units import show_duration
from pulse_p2p.engines.folders import Folders
from pulse_p2p.errors import Unavailable
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home

TIMEOUT_S = 600.0  # the next switch waits for a command, so that the folder it reads stays
_CHECK_S = 0.1
_STDERR = 2  # stdout is for events


@dataclass(frozen=True)
class Hooks:
    home: Home
    folders: Folders
    on_update: str | None = None
    on_withdraw: str | None = None

    def updated(self, manifest: Manifest) -> None:
        if self.on_update:
            facts: dict[str, object] = {
                "VERSION": manifest.version,
                "STEP": "" if manifest.step is None else manifest.step,
                "WEIGHTS_ID": manifest.weights_id.hex(),
                "PATH": self.folders.path(manifest) if self.folders.linked() == manifest else "",
            }
            self._run("--on-update", self.on_update, facts, manifest)

    def withdrawn(self, version: int) -> None:
        if self.on_withdraw:
            self._run("--on-withdraw", self.on_withdraw, {"VERSION": version})

    def _run(
        self, flag: str, command: str, facts: dict[str, object], loading: Manifest | None = None
    ) -> None:
        """Ends the command if it takes too long, or if the run disowns what it is `loading`."""
        facts |= {"HOME": self.home.path.resolve(), "RUN": self.home.run.hex()}
        process = subprocess.Popen(
            command,
            shell=True,
            env=os.environ | {f"PULSE_P2P_{name}": str(value) for name, value in facts.items()},
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            start_new_session=True,
        )
        what = f"the {flag} command for version {facts['VERSION']}"
        give_up_at = time.monotonic() + TIMEOUT_S
        try:
            while process.returncode is None:
                if time.monotonic() >= give_up_at:
                    raise Unavailable(f"{what} was ended after {show_duration(TIMEOUT_S)}")
                self.home.refresh()
                if loading and self.home.ledger.disowns(loading):
                    raise Unavailable(f"{what} was ended")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_CHECK_S)
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            raise Unavailable(f"{what} failed with status {process.returncode}")
