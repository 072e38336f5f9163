"""A server of a tiny model, with its client and its run."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import openai
import torch

from pulse_p2p.api import asgi, seeded
from pulse_p2p.api.app import Api
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.store.home import Home
from tests.model.following import Stepped
from tests.model.models import Training, byte_tokenizer, load, tiny
from tests.processes import PATIENCE_S, eventually

HELLO = [{"role": "user", "content": "héllo"}]
IDS = {"return_token_ids": True}
LONG = IDS | {"ignore_eos": True}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


class Server:
    def __init__(self, root, stack, model=None, device="cpu", max_requests=96, pin=None, **options):
        self.tokenizer = byte_tokenizer()
        self.training = Training(root, model or tiny(tie_word_embeddings=True), self.tokenizer)
        home, self.device = Home(self.training.home), device
        self.api = Api("tiny", key="sesame", max_requests=max_requests)
        self.api.backend = ServedModel(home, device=device, **{"drain_s": PATIENCE_S} | options)
        stack.callback(self.api.backend.withdraw, "the test is over")
        self.node = Stepped(home, self.api.backend, pin=pin)
        self.url = stack.enter_context(asgi.listening(self.api.app, "127.0.0.1", 0)) + "/v1"
        self.client = stack.enter_context(
            openai.OpenAI(base_url=self.url, api_key="sesame", max_retries=0)
        )

    def advance(self, *arguments, **options):
        manifest = self.training.publish(*arguments, **options)
        assert self.node.step() == manifest.version, self.node.error
        return manifest

    def complete(self, prompt="Once", **options):
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 2, "extra_body": IDS} | options
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    @property
    def scheduler(self):
        return self.api.backend._scheduler

    @property
    def model(self):
        """Only the server can call it, but a test can hook it."""
        return self.api.backend._live.model

    @property
    def reference(self):
        """The served version, as transformers loads it."""
        return self.checkpoint(self.scheduler.loaded.manifest.version)

    def checkpoint(self, version):
        kind = type(self.training.model)
        return kind.from_pretrained(self.training.folders[version]).to(self.device)

    def http(self, path, **body):
        """A POST with a body, else a GET."""
        url, headers = self.url.removesuffix("/v1") + path, {"authorization": "Bearer sesame"}
        method = "POST" if body else "GET"
        return self.client._client.request(method, url, json=body or None, headers=headers)

    @contextmanager
    def interrupted(self, request, steps):
        """Holds `request` after `steps`, until the body has given the model's thread a call."""
        counter, is_held = itertools.count(1), threading.Event()

        def read_and_hold(*arguments, **options):
            logits = read(*arguments, **options)
            if next(counter) == steps:
                is_held.set()
                eventually(self.scheduler._thread._work_queue.qsize)
            return logits

        read = (runner := self.scheduler.batch.runner).read
        with ThreadPoolExecutor(1) as pool, mock.patch.object(runner, "read", read_and_hold):
            reply = pool.submit(request)
            assert is_held.wait(PATIENCE_S)
            yield reply

    def expected(self, version, prompt, count=8):
        """transformers' own greedy tokens and their logprobs."""
        ids = torch.tensor([prompt], device=self.device)
        # Copied out of the mapped file: in float32, a kernel's rounding depends on alignment.
        made = (
            copy.deepcopy(load(self.training.folders[version]))
            .to(self.device)
            .generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
        )
        tokens = made.sequences[0, len(prompt) :].tolist()
        steps = zip(made.logits, tokens, strict=True)
        return tokens, [logits[0].log_softmax(-1)[token].item() for logits, token in steps]

    def assert_exact(self, reply):
        choice = reply.choices[0]
        expected = self.expected(reply.version, choice.prompt_token_ids)
        assert (choice.token_ids, choice.logprobs.token_logprobs) == expected


def seeded_generate(model, prompt, seed, **settings):
    """Eight tokens, drawn with our noise from the scores of transformers' `generate`."""
    ids, settings = torch.tensor([prompt]), {"top_k": 0, "max_new_tokens": 1} | settings
    for _ in range(8):
        made = model.generate(
            ids, do_sample=True, output_scores=True, return_dict_in_generate=True, **settings
        )
        token = seeded.pick(made.scores[0], [seeded.Draw(seed, 0, ids.shape[1])])
        ids = torch.cat([ids, token[None]], 1)
    return ids[0, len(prompt) :].tolist()


def logprobs_of(model, prompt, tokens):
    """From one forward pass, with no cache."""
    ids = torch.tensor([[*prompt, *tokens]], device=model.device)
    with torch.inference_mode():
        logprobs = model(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return logprobs[range(len(tokens)), tokens].tolist()
