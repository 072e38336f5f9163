"""What the command line lets a volunteer choose. `--help` imports this, so it imports little."""

from enum import StrEnum


class OnSwitch(StrEnum):
    """What becomes of the requests in flight when a new version arrives."""

    DRAIN = "drain"  # they finish on the old version, or are ended at a deadline
    CONTINUE = "continue"  # they pause between two tokens, and go on with the new version


class Backend(StrEnum):
    """What runs the built-in server's model."""

    AUTO = "auto"
    TORCH = "torch"
    LLAMA_CPP = "llama.cpp"
