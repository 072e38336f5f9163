"""How hard the server is working, for `status` and the metrics."""

import time
from collections import deque
from dataclasses import dataclass, field

from pulse_p2p.common.units import show_duration
from pulse_p2p.node.status import Figure, Section

_RATE_SAMPLES = 10  # `section` is called once a second


@dataclass
class Counts:
    """Only the model's thread writes these. Totals count from the server's start."""

    max_batch: int
    batch_size: int = 0
    waiting: int = 0
    tokens: int = 0
    read_tokens: int = 0
    reused_tokens: int = 0
    requests: int = 0
    waited_s: float = 0.0
    paused_s: float = 0.0
    _samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_RATE_SAMPLES))

    def section(self) -> Section:
        now, tokens = time.monotonic(), self.tokens
        then, earlier = self._samples[0] if self._samples else (now, tokens)
        self._samples.append((now, tokens))
        rate = (tokens - earlier) / (now - then) if now > then else 0.0
        text = (
            f"{rate:,.0f} tokens/s, a batch of {self.batch_size} of {self.max_batch}, "
            f"{self.waiting} waiting"
        )
        if self.requests:
            wait, pause = map(show_duration, (self.waited_s / self.requests, self.paused_s))
            text += f"; {self.requests:,} started, after {wait} on average; paused for {pause}"
        figures = [
            Figure("tokens_per_second", rate, "Tokens generated a second, over the last ten."),
            Figure("batch_size", self.batch_size, "Choices that are being generated."),
            Figure("max_batch_size", self.max_batch, "The value of --max-batch."),
            Figure("waiting_requests", self.waiting, "Requests that have not started."),
            Figure("tokens_total", tokens, "Tokens generated."),
            Figure("read_tokens_total", self.read_tokens, "Tokens that the model has read."),
            Figure("reused_tokens_total", self.reused_tokens, "Tokens found in the prefix cache."),
            Figure("requests_total", self.requests, "Requests started."),
            Figure("queue_wait_seconds_total", self.waited_s, "Time that they waited to start."),
            Figure("paused_seconds_total", self.paused_s, "Time spent writing new weights."),
        ]
        return Section(text, figures)
