"""A volunteer in a few lines, whose switches fall on exact tokens, and a run to check it on."""

import inspect
import itertools

import torch

from pulse_p2p.api.backend import Start
from pulse_p2p.api.requests import Completion
from pulse_p2p.api.sampling import Sampler, Turn, pick
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.model.live import LiveModel
from pulse_p2p.model.loading import Recipe, cache_name
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision
from tests.model.models import Training, byte_tokenizer

names = map(str, itertools.count())


def request_of(**fields):
    usual = {"prompt": "Once upon", "max_tokens": 12, "n": 4, "logprobs": 0, "ignore_eos": True}
    return Completion(**usual | {"for_gateway": True, "seed": 7} | fields)


def pieces(events):
    return [piece for event in events if isinstance(event, list) for piece in event]


class Volunteer:
    """It draws a token at a time, and keeps its keys and values across a switch."""

    def __init__(self, home, dtype="auto", precision=Precision.FULL):
        self.home, self.precision = Home(home), precision
        self.live = LiveModel(self.home, Recipe(torch.device("cpu"), dtype, precision), kept=2)
        self.live.move_to(self.home.newest_held())
        self.texts = Texts(self.live.files)

    @torch.no_grad()
    def answer(self, request, switches, cached=(), rereads=()):
        """`switches` has the version that takes over after each count of tokens, from 0 on.

        `cached` says which older versions read the start of the prompt, as `read_by` does. After
        each count of tokens in `rereads`, everything is read again.
        """
        (prompt,), sampler = self.texts.prompts(request), Sampler(request, self.texts)
        limit, made = self.texts.limit(request, prompt), {n: [] for n in range(request.n)}
        choices = {n: self.texts.choice(request, n, prompt) for n in made}
        events, cache, read = [], None, 0
        for version, count in cached:
            self.live.move_to(self.home.ledger.line[version])
            _, cache = self._step([prompt[read : read + count]] * request.n, cache, read)
            read += count
        for count in range(limit):
            if count in switches:
                self.live.move_to(manifest := self.home.ledger.line[switches[count]])
                events.append(Start.of(manifest, [prompt], self.precision))
            if count in rereads:
                cache, read = None, 0
            is_whole = read < len(prompt)
            unread = [prompt[read:] + ids if is_whole else ids[-1:] for ids in made.values()]
            (logits, cache), read = self._step(unread, cache, read), len(prompt) + count
            events.append([])
            for number, token in zip(
                made, pick(logits, [Turn(sampler, prompt, made)]), strict=True
            ):
                made[number].append(token.id)
                events[-1].append(piece := choices[number].add(token, is_last=count + 1 == limit))
                piece.read_by = [] if count in rereads else None if count else list(cached) or None
            kept = [row for row, piece in enumerate(events[-1]) if not piece.finish]
            if not kept:
                break
            if len(kept) < len(made):
                made = {p.choice: made[p.choice] for p in events[-1] if not p.finish}
                cache.reorder_cache(torch.tensor(kept))
        return events

    def _step(self, rows, cache, read):
        ids = torch.tensor(rows)
        positions = torch.arange(read, read + ids.shape[1]).expand_as(ids)
        takes = inspect.signature(self.live.model.forward).parameters
        name = cache_name(takes)
        options = {name: cache, "use_cache": True, "logits_to_keep": 1}
        output = self.live.model(ids, position_ids=positions, **options)
        return output.logits[:, -1].float(), output[name]


class Run:
    """Some versions of a tiny model, a volunteer and a verifier."""

    def __init__(self, root, model, versions=3, share=0.2, dtype="auto", devices=("cpu",)):
        self.training = Training(root, model, byte_tokenizer())
        for _ in range(versions):
            self.training.publish(share=share)
        self.volunteer = Volunteer(self.training.home, dtype)
        self.answer = self.volunteer.answer
        self.verifier = Verifier(self.training.home, devices, max_lag=2)

    def check(self, request, events, is_seeded=True, name=None):
        return self.verifier.check([Reply(name or next(names), request, events, is_seeded)])[0]
