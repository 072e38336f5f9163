"""Publish from inside a trainer.

The weights are double-buffered in host memory. One buffer holds the newest version. `publish` fills
the other, and a background thread encodes it against the first, after which they swap. So the host
holds two copies, and a buffer is never written while it is being read.
"""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, Self

import filelock  # noqa: F401 (see the end of this file)
import torch
import torch.distributed as dist

from pulse_p2p.common.paths import expanded
from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.owner.publish import check_step, publish
from pulse_p2p.protocols.policy.rebase import MAX_CHAIN
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.publishing.adapters import loaded_from
from pulse_p2p.publishing.capture import Capture, Captured, join_gathers
from pulse_p2p.publishing.live import Weights
from pulse_p2p.publishing.origin import name_origin, suggest_origin
from pulse_p2p.publishing.seeding import Seeder
from pulse_p2p.publishing.staging import Buffer
from pulse_p2p.store.home import Home
from pulse_p2p.weights.snapshot import Snapshot

log = logging.getLogger(__name__)


class Publication:
    """One call of `publish`. Reading `version`, `weights_id` or `patch_bytes` waits for it.

    They are None if the step was `skipped`, and on ranks that only help to gather.
    """

    def __init__(self, step: int | None, encoding: futures.Future[Manifest] | None) -> None:
        self.step = step
        self.skipped = encoding is None
        self._encoding = encoding

    def done(self) -> bool:
        return self._encoding is None or self._encoding.done()

    @property
    def version(self) -> int | None:
        return self._encoding.result().version if self._encoding else None

    @property
    def weights_id(self) -> str | None:
        return self._encoding.result().weights_id.hex() if self._encoding else None

    @property
    def patch_bytes(self) -> int | None:
        """None also for a run's first version, which has no patch."""
        patch = self._encoding.result().patch if self._encoding else None
        return patch.size_bytes if patch else None

    def __await__(self) -> Generator[Any, None, Self]:
        if self._encoding:
            yield from asyncio.shield(asyncio.wrap_future(self._encoding)).__await__()
        return self


class Publisher:
    """Publishes a trainer's weights to the run in `home`, which it starts if there is none.

        with Publisher("my-run", tokenizer=tokenizer) as publisher:
            for step in range(steps):
                ...
                publisher.publish(model, step=step)

    Under torch.distributed, every rank makes the same calls, and only `rank` uses the home.
    docs/api.md describes each option.
    """

    def __init__(
        self,
        home: str | os.PathLike[str],
        *,
        config: Any = None,
        tokenizer: Any = None,
        dtype: torch.dtype | None = torch.bfloat16,
        keep_fp32: Sequence[str] = (),
        when_busy: Literal["wait", "skip"] = "wait",
        seed: bool = True,
        listen: Sequence[str] | None = None,
        announce: Sequence[str] = (),
        yields: bool | None = None,
        bootstrap: Sequence[str] = (),
        private: bool = False,
        base_every: int | None = None,
        origin: str | Literal[False] | None = None,
        rank: int = 0,
        allow_partial: bool = False,
        gateway: bool | Mapping[str, Any] = False,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16, torch.float32, None):
            raise BadInput(f"dtype must be torch.bfloat16, torch.float16 or None, not {dtype!r}")
        if when_busy not in ("wait", "skip"):
            raise BadInput(f"when_busy must be 'wait' or 'skip', not {when_busy!r}")
        if base_every is not None and not 1 <= base_every <= MAX_CHAIN:
            raise BadInput(f"base_every must be between 1 and {MAX_CHAIN}, not {base_every}")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise BadInput("tokenizer must be a tokenizer or processor; give a folder as `config`")
        if not (isinstance(origin, str) or origin is None or origin is False):
            raise BadInput(f"origin must be a Hugging Face id or False, not {origin!r}")
        if not isinstance(yields, bool | None):
            raise BadInput(f"yields must be True or False, not {yields!r}")
        options = {} if gateway is True else gateway if isinstance(gateway, Mapping) else None
        if options is not None and not seed:
            raise BadInput("a gateway needs a node, so it cannot go with seed=False")
        self.tokenizer = tokenizer
        self.stored: Manifest | None = None  # of the last version whose encoding has finished
        self._when_busy, self._base_every = when_busy, base_every
        self._lock = threading.Lock()
        self._is_closed = False
        self._encoding: futures.Future[Manifest] | None = None
        self._version: int | None = None
        self._previous: tuple[Snapshot, bytes] | None = None
        self._buffers = [Buffer(), Buffer()]  # the one to fill, then the one that `_previous` reads
        self._background = futures.ThreadPoolExecutor(1, "pulse-p2p publisher")
        self._seeder: Seeder | None = None
        self._home: Home | None = None  # used only by the background thread
        if _is_rank(rank):
            self._capture = Capture(config, dtype, _strings(keep_fp32), allow_partial)
            self._seeder = Seeder(expanded(home), _strings(bootstrap), private=private)
            if origin is not None:
                name_origin(Home(self._seeder.path), origin)
            if seed:
                addresses = None if listen is None else _strings(listen)
                self._seeder.start(addresses, _strings(announce), options, yields=yields)
        _unclosed.add(self)

    @property
    def is_publishing(self) -> bool:
        """False on ranks that only help to gather."""
        return self._seeder is not None

    @property
    def invite(self) -> str | None:
        """What others need to join the run. None on ranks that only help to gather."""
        return self._seeder.invite() if self._seeder else None

    @property
    def gateway_url(self) -> str | None:
        """An OpenAI client's `base_url`, if a gateway is running on the home."""
        return self._seeder.gateway_url() if self._seeder else None

    @property
    def gateway_key(self) -> str | None:
        """The API key of the gateway that this Publisher started."""
        return self._seeder.gateway_key if self._seeder else None

    @property
    def version(self) -> int | None:
        """The version of the weights that were last given to `publish`.

        While they are being encoded, it is the number that they will get. It waits only for a
        Publisher's first version.
        """
        previous, encoding = self._version, self._encoding
        if encoding and (previous is None or encoding.done()):
            return encoding.result().version
        return previous + 1 if encoding and previous is not None else previous

    def find_origin(self, model: torch.nn.Module) -> None:
        """Make the Hub's model that this one was loaded from the run's origin, if it has none."""
        if self._seeder:
            suggest_origin(Home(self._seeder.path), *loaded_from(model))

    def publish(self, weights: Weights, step: int | None = None) -> Publication:
        """Copy a model, a state dict or (name, tensor) pairs, and publish them in the background.

        If the last version failed, this raises its error instead.
        """
        step = check_step(step)
        with self._lock:
            if self._is_closed:
                raise Unavailable("this Publisher is closed")
            if not self._seeder:
                join_gathers(weights)
                return Publication(step, None)
            if self._when_busy == "skip" and self._encoding and not self._encoding.done():
                log.warning("skipped step %s: the version before it is still being encoded", step)
                join_gathers(weights)
                return Publication(step, None)
            try:
                self._finish()
            except Exception:
                join_gathers(weights)
                raise
            captured = self._capture.take(weights, self.tokenizer, self._buffers[0])
            self._encoding = self._background.submit(
                self._encode, self._seeder.path, captured, step
            )
            return Publication(step, self._encoding)

    def wait(self, *, peers: int = 0, timeout_s: float | None = None) -> None:
        """Wait until the last version is durable, then up to `timeout_s` for `peers` to hold it."""
        with self._lock:
            self._finish()
        if self._seeder and peers and self._version is not None:
            self._seeder.wait_for_peers(self._version, peers, timeout_s)

    def close(self, *, peers: int = 0, timeout_s: float | None = None) -> None:
        """`wait`, then stop seeding and free the copies."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        try:
            self.wait(peers=peers, timeout_s=timeout_s)
        finally:
            self._background.shutdown()
            self._previous, self._buffers = None, []
            if self._seeder:
                self._seeder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:
        """Wait for the background, and raise what went wrong there, once."""
        if self._encoding:
            futures.wait([self._encoding])  # Ctrl-C here must not forget an encoding under way
            encoding, self._encoding = self._encoding, None
            self._version = encoding.result().version
        if self._seeder:
            self._seeder.check()

    def _encode(self, path: Path, captured: Captured, step: int | None) -> Manifest:
        try:
            new = self._buffers[0].snapshot(*captured)
            self._home = self._home or Home(path)
            manifest = publish(
                self._home,
                new,
                step=step,
                base_every=self._base_every,
                previous=self._previous,
                cache=False,
            )
        except Exception as error:
            log.error("step %s was not published: %s", step, describe(error))
            raise
        parent = self._home.ledger.manifest(manifest.previous)
        if self._previous and parent and parent.restores is not None:
            log.warning(
                "the run was rolled back to version %d, and version %d now replaces that "
                "with the trainer's own weights",
                parent.restores,
                manifest.version,
            )
        self._previous, self.stored = (new, manifest.weights_id), manifest
        self._buffers.reverse()
        return manifest


def _is_rank(rank: int) -> bool:
    """Whether this process has that rank. Before its group exists, torchrun's variables tell."""
    if dist.is_available() and dist.is_initialized():
        own, count = dist.get_rank(), dist.get_world_size()
    else:
        own, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if not 0 <= rank < max(count, own + 1):
        raise BadInput(f"there is no rank {rank} among {count}")
    return own == rank


def _strings(values: Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _let_encodings_finish() -> None:
    futures.wait([publisher._encoding for publisher in _unclosed if publisher._encoding])


_unclosed: weakref.WeakSet[Publisher] = weakref.WeakSet()
# `atexit` is too late: by then thread pools refuse work, so the last version would be lost.
threading._register_atexit(_let_encodings_finish)  # type: ignore[attr-defined]
# A DataLoader's worker must not be forked in the middle of an encoding. Hooks run newest first, and
# filelock's hook stops locks from being released, so filelock must be imported before this line.
os.register_at_fork(before=_let_encodings_finish)
