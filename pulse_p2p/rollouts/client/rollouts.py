"""The client for a training loop of one's own. Every trainer's adapter is a layer on it."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, Self

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.client.batches import Batches, Groups
from pulse_p2p.rollouts.client.connection import Connection
from pulse_p2p.rollouts.client.groups import Group, Prompt, group_of, request_of
from pulse_p2p.rollouts.client.pace import oldest_to_start_on
from pulse_p2p.rollouts.client.tally import Loss, Provenance, Tally

TIMEOUT_S = 3600.0  # a volunteer's first download can take this long


class Unweighed(BadInput):
    """A trainer that would learn badly from 8-bit volunteers has a gateway that takes them."""


class Publishing(Protocol):
    """The part of `Publisher` that is used here."""

    stored: Manifest | None

    @property
    def version(self) -> int | None: ...

    @property
    def gateway_url(self) -> str | None: ...

    @property
    def gateway_key(self) -> str | None: ...


class Rollouts:
    """Gets rollouts from a run's volunteers, who go on generating while the trainer learns.

        with Publisher("my-run", tokenizer=tokenizer, gateway=True) as publisher:
            publisher.publish(model)
            with Rollouts(publisher, n=8, max_tokens=4096) as rollouts:
                for groups in rollouts.batches(dataset, 16):
                    for group in groups:
                        rewards = [grade(each.text, group.row) for each in group.rollouts]
                        rollouts.report(group, rewards)
                        add_gradient(model, group, rewards)
                    optimizer.step()
                    publisher.publish(model)
                    print(rollouts.stats())

    `run` is the run's Publisher, or a gateway's URL. Give both a Publisher and `url` if its gateway
    is on another machine. `fields` are those of a request, such as `n` and `temperature`.

    A group's staleness is the number of versions that were published after its last token's.
    `batches` and `groups` keep that within `max_staleness`, and 0 makes training on-policy. To
    count from the first token would drop long rollouts more often than short ones, and so teach the
    model to be brief. A long rollout's earlier tokens are older, as `Rollout.versions` shows.

    So weigh each token by its logprob. That also corrects for 8-bit volunteers, if the gateway
    takes them. A loop that does not should pass `weighs_logprobs=False`, which refuses them.

    A request that fails for any reason but its own fault is sent again for `timeout_s`.
    """

    def __init__(
        self,
        run: Publishing | str,
        *,
        max_staleness: int = 4,
        url: str | None = None,
        api_key: str | None = None,
        timeout_s: float = TIMEOUT_S,
        weighs_logprobs: bool = True,
        **fields: Any,
    ) -> None:
        if not (isinstance(max_staleness, int) and max_staleness >= 0):
            raise BadInput(f"max_staleness must be 0 or more versions, not {max_staleness!r}")
        if not timeout_s >= 0:
            raise BadInput(f"timeout_s must be 0 or more, not {timeout_s}")
        if isinstance(run, str):
            publisher, url = None, url or run
        elif hasattr(type(run), "gateway_url"):
            publisher = run
            api_key = api_key or (None if url else run.gateway_key)
        else:
            raise BadInput(f"Rollouts needs a Publisher or a gateway's URL, not {run!r:.100}")
        self.max_staleness, self.tally = max_staleness, Tally()
        self._publisher, self._fields, self._weighs_logprobs = publisher, fields, weighs_logprobs
        self._first_version: int | None = None  # the Publisher's, at the first request
        self._weights_ids: dict[int, str] = {}  # of the Publisher's versions
        self._connection = Connection(
            lambda: url or (publisher.gateway_url if publisher else None), api_key, timeout_s
        )
        self._connection.start(self._connection.look).result()

    # Many prompts

    def batches(self, rows: Iterable[Any], size: int) -> Batches:
        """Lists of `size` groups in the order that they finish, for `for` or `async for`.

        A row is a prompt, or a mapping with a "prompt", as in a dataset. It comes back as
        `Group.row`. Its "sampling", if it has that, overrides the request's fields.
        """
        return Batches(self, rows, size)

    def groups(self, rows: Iterable[Any]) -> Groups:
        """The same, one group at a time."""
        return Groups(self.batches(rows, 1))

    # One prompt

    def generate(self, prompt: Prompt, **fields: Any) -> Group:
        """Raises `Overlong` if the prompt does not fit the model's context.

        Give the turns of an episode one `session_id`. They then go to one volunteer, which does
        not read the earlier turns again.
        """
        future = self.start({"prompt": prompt, "sampling": fields})
        try:
            return self._used(future.result())
        finally:
            future.cancel()

    async def agenerate(self, prompt: Prompt, **fields: Any) -> Group:
        """`generate` for asyncio. Cancelling it recalls the request."""
        future = self.start({"prompt": prompt, "sampling": fields})
        return self._used(await asyncio.wrap_future(future))

    # What the trainer gives back, and what it is told

    def report(self, group: Group | str, rewards: Sequence[float]) -> None:
        """Tells the gateway each rollout's reward, by which it finds volunteers that select.

        `group` may be its id. This does not block. A group with an unscored rollout is left out.
        """
        if isinstance(group, Group) and len(rewards) != len(group.rollouts):
            raise BadInput(f"{len(rewards)} rewards were given for {len(group.rollouts)} rollouts")
        values = [math.nan if each is None else float(each) for each in rewards]
        if all(map(math.isfinite, values)):
            reply = group if isinstance(group, str) else group.id
            self._connection.unsent_rewards.append({"id": reply, "values": values})

    def is_suspect(self, group: Group | str) -> bool:
        """Whether its volunteer was dropped, and made it after the last check that it passed."""
        return (group if isinstance(group, str) else group.id) in self._connection.suspects

    def stats(self) -> dict[str, float]:
        """Figures for the trainer's log, which cover the time since the last call."""
        self.tally.review(self._connection.suspects)
        figures = self.tally.take() | {"volunteers": self._connection.swarm.working_count}
        if self._publisher and (stored := self._publisher.stored) and stored.patch:
            figures["patch_bytes"] = stored.patch.size_bytes
        return {f"pulse/{name}": float(value) for name, value in figures.items()}

    @property
    def url(self) -> str:
        return self._connection.url

    @property
    def version(self) -> int:
        """The trainer's version: the newest that the Publisher or the gateway knows of."""
        ours = self._publisher.version if self._publisher else None
        return max(ours or 0, self._connection.swarm.version or 0)

    def close(self) -> None:
        """Sends the last rewards, and recalls the work that is under way."""
        self._connection.close()
        self.tally.review(self._connection.suspects)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For `Batches`, and for adapters whose trainer has a queue of its own

    def fields_of(self, row: Any) -> Mapping[str, Any]:
        own = row.get("sampling") if isinstance(row, Mapping) else None
        return {**self._fields, **(own or {})}

    def start(self, row: Any) -> Future[Group]:
        """Asks for a row's group. Nothing is tallied, since the trainer may never get it."""
        if isinstance(row, Mapping) and "prompt" not in row:
            raise BadInput(f"a row needs a 'prompt', and this one has {list(row)!r:.200}")
        self._admit(self._connection.swarm.precision)  # now, and not hours into the run
        fields = dict(self.fields_of(row))
        if "version" not in fields:
            fields.setdefault("min_version", self._oldest_to_start_on())
        route, body = request_of(row["prompt"] if isinstance(row, Mapping) else row, fields)
        read = partial(self._read, with_top=bool(fields.get("top_logprobs")))
        post = partial(self._connection.post, route, body, read, self.check_publisher)
        return self._connection.start(post)

    def check_publisher(self) -> None:
        """Raises the error of a version that was not published, whose rollouts would never come."""
        _ = self.version

    def look(self) -> Future[None]:
        """Asks for news. A gateway that is not answering does not hold up what is ready."""
        if self._connection.is_answering:
            return self._connection.start(self._connection.look)
        (done := Future[None]()).set_result(None)
        return done

    def has_room(self, batch_size: int) -> bool:
        """Whether more requests would be worked on, and not only wait at the gateway."""
        swarm = self._connection.swarm
        is_working = self._connection.is_answering and swarm.working_count > 0
        return is_working and swarm.waiting < batch_size

    def why_unfit(self, made: Provenance, *, may_be_stale: bool = False) -> Loss | None:
        """Why the trainer must not get these rollouts now, if that is so."""
        self._review(made)
        if any(map(self.is_suspect, made.replies)):
            return "dropped_suspect"
        is_stale = self.version - made.version > self.max_staleness
        return "dropped_stale" if is_stale and not may_be_stale else None

    def _oldest_to_start_on(self) -> int:
        """Versions before the first may be from steps that a restarted trainer has gone back on."""
        if self._first_version is None and self._publisher:
            self._first_version = self._publisher.version
        return max(oldest_to_start_on(self.version, self.max_staleness), self._first_version or 0)

    def _read(self, reply: bytes, *, with_top: bool) -> Group:
        self._admit((group := group_of(reply, with_top=with_top)).precision)
        return group

    def _admit(self, precision: str) -> None:
        if precision != "full" and not self._weighs_logprobs:
            raise Unweighed(
                "this trainer does not weigh rollouts by their logprobs, so it cannot learn from "
                "8-bit volunteers; run the gateway with `--precision full`"
            )

    def _review(self, made: Provenance) -> None:
        self.tally.review(self._connection.suspects)
        if self._publisher and (stored := self._publisher.stored):
            self._weights_ids[stored.version] = stored.weights_id.hex()
        if any(self._weights_ids.get(v, given) != given for v, given in made.weights_ids.items()):
            raise BadInput(f"{self.url} answered with other weights; is it another run's gateway?")

    def _used(self, group: Group) -> Group:
        self._review(made := Provenance.of([group]))
        self.tally.used(made, self.version)
        return group
