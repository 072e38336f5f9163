"""SGLang. It is updated through its route /update_weights_from_disk.

SGLang has no pause that lets requests finish, but the update itself waits for those in flight and
holds back new ones. So to drain, we pause it only at the deadline, or after a failure.
"""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pulse_p2p.api.backend import LEAST_LOGPROB, Json
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.drawing import Ask, Chunk, Drawn, labels_of
from pulse_p2p.engines.engine import Counters, Engine, Facts, label_of
from pulse_p2p.engines.fit import config_in, is_lossy_cache
from pulse_p2p.errors import BadInput, PulseError, Unavailable, describe
from pulse_p2p.protocols.records.signed import Manifest

log = logging.getLogger(__name__)

# Options that keep prefixes outside SGLang, where the flush after an update does not reach them.
_OUTSIDE_CACHES = (
    "hicache_storage_backend",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
)
# Without these it hides who else uses it, or holds back a token that it has drawn while paused.
_TO_KEEP_CACHES = {
    "enable_metrics": True,
    "disable_overlap_schedule": True,
    "stream_interval": 1,
    "pp_size": 1,
}
# Its logprobs always come after the penalties and before top-k and top-p. Its repetition penalty
# leaves out the prompt.
_LACKS = frozenset(
    {
        "raw_logprobs_of_shifted_logits",
        "processed_logprobs_of_truncated_logits",
        "repetition_penalty",
    }
)


class Sglang(Engine):
    NAME = "SGLang"
    USUAL_URL = "http://127.0.0.1:30000"
    ROUTE = "/generate"
    HINTS: ClassVar = {
        ("GET", 401): "give its --api-key with --engine-api-key",
        ("POST", 401): "give its --admin-api-key with --engine-key",
        ("POST", 403): "start it with --admin-api-key, and give that key with --engine-key",
    }

    def _describe(self) -> Facts:
        options, model = self._get("/server_info"), self._get("/model_info")
        self._check_options(options)
        try:
            context = options["max_req_input_len"]  # a few tokens short of its whole context
            slots = options.get("max_running_requests") or self._settings.max_batch
            config = config_in(model["model_path"]) or {"model_type": model.get("model_type")}
        except (LookupError, TypeError):
            raise BadInput(
                f"what answers at {self.url} does not describe itself as SGLang"
            ) from None
        wrong = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
            for name, value in _TO_KEEP_CACHES.items()
            if options.get(name) != value
        ]
        remedy = f"restart it with {' '.join(wrong)}" if wrong else None
        altering = {
            "--quantization": options.get("quantization"),
            "--modelopt-quant": options.get("modelopt_quant"),
            "--kv-cache-dtype": is_lossy_cache(options.get("kv_cache_dtype")),
            "--json-model-override-args": options.get("json_model_override_args", "{}") != "{}",
        }
        return Facts(config, context, slots, remedy, [*filter(altering.get, altering)])

    def _check_options(self, options: Json) -> None:
        """Refuse a server on which an update would spoil a draft model or leave old prefixes."""
        draft = options.get("speculative_draft_model_path")
        if options.get("speculative_algorithm") and draft not in (None, options.get("model_path")):
            raise BadInput(
                "SGLang would load each version into its draft model too; "
                "restart it without --speculative-draft-model-path"
            )
        if option := next(filter(options.get, _OUTSIDE_CACHES), None):
            raise BadInput(
                "SGLang would reuse prefixes that an older version computed; "
                f"restart it without --{option.replace('_', '-')}"
            )
        if self._continues and options.get("disaggregation_mode") == "prefill":
            raise BadInput(
                "a paused SGLang prefill server keeps an older version's prefixes; "
                "use --on-switch drain"
            )
        if not self._is_ours:
            log.info("SGLang will list the model under each version's path, not its present name")

    def label(self) -> str:
        return str(self._get("/model_info").get("weight_version"))

    def _load(self, folder: Path, manifest: Manifest, keeps_caches: bool) -> None:
        def end_requests() -> None:
            with suppress(PulseError):  # the update then fails as well, and says why
                self._abort()

        update = {"model_path": str(folder), "weight_version": label_of(manifest)}
        deadline = threading.Timer(self._settings.drain_s, end_requests)
        deadline.daemon = True
        if not (self._continues or keeps_caches):
            deadline.start()
        try:
            reply = self._call(
                "/update_weights_from_disk", update | {"flush_cache": not keeps_caches}
            )
        finally:
            deadline.cancel()
            if deadline.is_alive():
                deadline.join()  # its pause must not arrive after we resume
        if reply.get("success") is not True:
            raise Unavailable(f"SGLang did not load {folder}: {reply.get('message')}")

    def _drain(self) -> None:
        """The update itself waits for the requests in flight."""

    def _suspend(self) -> None:
        self._call("/pause_generation", {"mode": "retract"})

    def _freeze(self) -> None:
        self._call("/pause_generation", {"mode": "in_place"})

    def _abort(self) -> None:
        self._call("/pause_generation", {"mode": "abort"})

    def _resume(self) -> None:
        self._call("/continue_generation", {})

    def _count(self) -> Counters:
        (first_tokens,) = self._metrics("sglang:time_to_first_token_seconds_count")
        return Counters(first_tokens, 0)  # each chunk counts its own request's preemptions

    def _lacks(self) -> frozenset[str]:
        """A variable decides whether logprobs include the temperature, and no route shows it."""
        if self._spread(temperature=2) < 0.75 * self._spread(temperature=1):
            return _LACKS | {"raw_logprobs"}
        log.warning(
            "most jobs that have a temperature will go to others; "
            "restart SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"
        )
        return _LACKS | {"processed_logprobs"}

    def _spread(self, temperature: float) -> float:
        """How far apart the logprobs of the likeliest tokens are, after one fixed token."""
        request = Completion(prompt="", temperature=temperature, logprobs=20)
        body = self.body(Ask(request, [0], 0, 0, 1, [], "probe")) | {"stream": False}
        reply = self._json(self._send("POST", self.ROUTE, body, self.api_key))
        self.stints.first_tokens += 1
        try:
            logprobs = self.read(reply, 0).tokens[0].top.values()
            return max(logprobs) - min(logprobs)
        except (LookupError, TypeError, ValueError) as error:
            raise Unavailable(f"cannot read SGLang's answer: {describe(error)}") from None

    def body(self, ask: Ask) -> Json:
        lengths = {"min_new_tokens": ask.min_tokens, "max_new_tokens": ask.max_tokens}
        return {
            "input_ids": ask.ids,
            "sampling_params": ask.sampling() | lengths | {"sampling_seed": ask.seed},
            "return_logprob": ask.request.top_count is not None,
            "top_logprobs_num": ask.request.top_count or 0,
            "cache_salt": ask.cache_salt,
            "stream": True,
        }

    def read(self, event: Json, seen: int) -> Chunk:
        """A chunk repeats all the tokens so far, unless SGLang streams incrementally."""
        meta, ids, tokens = event["meta_info"], event["output_ids"], []
        if (meta["finish_reason"] or {}).get("type") == "abort":
            return Chunk([])
        scores, tops = meta.get("output_token_logprobs"), meta.get("output_top_logprobs")
        for at in range(seen if len(ids) >= meta["completion_tokens"] else 0, len(ids)):
            listed = (tops[at] if tops else None) or ()
            top = {token: LEAST_LOGPROB if value is None else value for value, token, _ in listed}
            tokens.append(Drawn(ids[at], scores[at][0] if scores else None, top))
        return Chunk(tokens, labels_of(meta.get("weight_versions")), meta["num_retractions"])
