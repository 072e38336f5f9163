"""For checks that run others' programs, which might report usage or probe a public address."""

import os
import signal
import subprocess
import sys

_MARK = "PULSE_P2P_ISOLATED"  # the id of the process that has moved, which `exec` keeps


def isolate() -> None:
    """Start this script again, in a network namespace that has only loopback. Needs Linux and root.

    It returns only there. SIGTERM then acts as Ctrl-C does, so that the script stops its children.
    """
    if os.environ.get(_MARK) != (pid := str(os.getpid())):
        again = ["unshare", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(again[0], again, os.environ | {_MARK: pid})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
