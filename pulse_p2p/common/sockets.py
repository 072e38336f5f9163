"""The process's limit on open files, which counts its sockets too."""

import resource
from contextlib import suppress


def allow_many_sockets() -> int:
    """Raises the limit, often 1,024, to what a large swarm needs if that is allowed. Returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 65536) if 0 < hard != resource.RLIM_INFINITY else 10240
    if not 0 < soft < wanted:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft
