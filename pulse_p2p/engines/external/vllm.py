"""vLLM. It is updated by sparse_disk patch files if that backend is on, or else by reloading.

With sparse_disk, vLLM keeps a host copy of its own. It builds it from the folder that it last
loaded, and advances it by numbered files. The numbers are ours, not the run's versions, so a jump
or a rollback is one ordinary patch.

If it has loaded our sampler, that draws the tokens, as plugins/orders.py describes.
"""

import logging
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import MAX_TOP_LOGPROBS, Completion
from pulse_p2p.engines import plugins, sparse_disk
from pulse_p2p.engines.drawing import Ask, Chunk, Drawn, labels_of
from pulse_p2p.engines.engine import Counters, Engine, EngineSettings, Facts, Overdue, label_of
from pulse_p2p.engines.fit import config_in, is_lossy_cache
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.plugins import orders
from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.host_copy import Changes, HostCopy
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import refuse_code

log = logging.getLogger(__name__)

CACHE_PATIENCE_S = 10.0  # an external cache may refuse a reset while it is being written
# The highest patch number that the engine may have seen. It must outlive this process.
_PATCH_COUNT = state.Key("vllm_patch_count", int, 0)
# vLLM refuses these or quietly changes them. Too many biases can even crash it.
_LACKS = frozenset({"temperature_above_2", "temperature_near_0", "many_stop_tokens", "many_biases"})
_MOST_STOP_TOKENS = 100
_GREEDY = Completion(prompt="", temperature=0, ignore_eos=True)
_OTHER_LOGPROBS = {"raw_logprobs": "processed_logprobs", "processed_logprobs": "raw_logprobs"}


class Vllm(Engine):
    NAME = "vLLM"
    USUAL_URL = "http://127.0.0.1:8000"
    ROUTE = "/v1/completions"
    TAKES_PATCHES_IF = "vLLM is 0.35 or later and has sparse_disk on"
    HINTS: ClassVar = {
        ("GET", 404): "it must be vLLM 0.27 or later, started with VLLM_SERVER_DEV_MODE=1"
    }

    def __init__(self, home: Home, folders: Folders, settings: EngineSettings) -> None:
        super().__init__(home, folders, settings)
        self._host = HostCopy(settings.host_copy)
        self._patches = folders.root / ".sparse_disk"
        self._is_sparse = False
        self._may_be_in_transfer = False
        self._model: Json = {}  # its `model_config`

    def decode_ahead(self) -> bool:
        return self._is_sparse and self._host.decode_ahead(self._home)

    def switch(self, manifest: Manifest) -> None:
        if not self.loaded and not self._is_ours:
            self._home.index.set(_PATCH_COUNT(0))
        elif self.loaded and self._is_sparse:
            if self._host.manifest != self.loaded:
                self._host.apply(self._host.changes_to(self._home, self.loaded))
            if self._patch(self._host.changes_to(self._home, manifest)):
                return
        super().switch(manifest)
        if self._is_sparse:  # make our host copy now, before this version can be pruned
            self._host.apply(self._host.changes_to(self._home, manifest))

    def _describe(self) -> Facts:
        info = self._get("/server_info?config_format=json")
        try:
            config = info["vllm_config"]
            self._model, scheduler = config["model_config"], config["scheduler_config"]
            context, slots = self._model["max_model_len"], scheduler["max_num_seqs"]
        except (LookupError, TypeError):
            raise BadInput(f"what answers at {self.url} does not describe itself as vLLM") from None
        transfer = config.get("weight_transfer_config") or {}
        self._is_sparse = transfer.get("backend") == "sparse_disk"
        self._may_be_in_transfer = self._is_sparse and self._get("/is_paused")["is_paused"]
        remedy = None
        if scheduler.get("stream_interval", 1) > 1:  # it would hold back tokens while paused
            remedy = "restart it without --stream-interval"
        elif not self._has_counters():
            remedy = "restart it without --disable-log-stats"
        model = self._model
        altering = {
            "--quantization": model.get("quantization") or model.get("quantization_config"),
            "--kv-cache-dtype": is_lossy_cache(config.get("cache_config", {}).get("cache_dtype")),
            "--hf-overrides": model.get("hf_overrides"),
        }
        sizes = config_in(model["model"]) or self._sizes()
        is_seeded = (
            model.get("logits_processors") == [plugins.PROCESSOR]
            and model["logprobs_mode"] == orders.LOGPROBS_MODE
            and not config.get("speculative_config")
        )
        return Facts(sizes, context, slots, remedy, [*filter(altering.get, altering)], is_seeded)

    def _has_counters(self) -> bool:
        with suppress(Unavailable):
            return "vllm:num_preemptions" in self._send("GET", "/metrics", None, self.api_key).text
        return False

    def _sizes(self) -> Json:
        """vLLM does not show its config, but it can print its model's modules."""
        printed = ""
        with suppress(Unavailable):
            reply = self._call("/collective_rpc", {"method": "get_model_inspection"})
            printed = "\n".join(map(str, reply.get("results", ())))
        sizes: Json = {}
        if table := re.search(r"\(embed_tokens\):.*_dim=(\d+), org_vocab_size=(\d+)", printed):
            sizes |= {"hidden_size": int(table[1]), "vocab_size": int(table[2])}
        if layers := re.findall(r"(\d+)\): (?:\d+ x )?\w+DecoderLayer\(", printed):
            sizes["num_hidden_layers"] = max(map(int, layers)) + 1
        return sizes

    def _patch(self, changes: Changes) -> bool:
        """Update the engine by one patch file, unless these changes call for a full reload."""
        manifest, selected = changes.manifest, sparse_disk.select(changes)
        if selected is None or changed_file(self._host.weights.files, changes.files):
            return False
        if not self._folders.allow_code:
            refuse_code(changes.files)
        if self._settings.every_folder:
            self._write(manifest)
        number = self._home.index.get(_PATCH_COUNT) + 1
        sparse_disk.write(path := sparse_disk.path_of(self._patches, number), selected)
        self._home.index.set(_PATCH_COUNT(number))
        with self._updating(manifest) as keeps_caches:
            self._transfer(number)
            self._finish(manifest, keeps_caches)
        self._host.apply(changes)
        path.unlink()
        if self._settings.every_folder:
            self._folders.link(manifest)
        return True

    def _write(self, manifest: Manifest) -> Path:
        return self._folders.write(manifest, self._host.at_hand)

    def _load(self, folder: Path, manifest: Manifest, keeps_caches: bool) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        if self._is_sparse and self._may_be_in_transfer:
            with suppress(Unavailable):  # an update that was left open would block ours
                self._call("/finish_weight_update", {})
        self._call("/collective_rpc", reload)
        if self._is_sparse:
            try:
                self._rebuild_its_copy()
            except Unavailable as error:
                log.warning("%s; using full reloads instead of sparse_disk", describe(error))
                self._is_sparse, self._host = False, HostCopy(self._settings.host_copy)
                self._call("/collective_rpc", reload)
        self._finish(manifest, keeps_caches)

    def _rebuild_its_copy(self) -> None:
        """Have vLLM make its host copy from the folder that it has just loaded.

        It then replays every patch file from number 1, so we give it empty ones up to the last.
        """
        count = self._home.index.get(_PATCH_COUNT)
        self._clear_patches()
        sparse_disk.write(self._patches / "blank", {})
        for number in range(1, count + 1):
            sparse_disk.path_of(self._patches, number).symlink_to("blank")
        info = {"patch_dir": str(self._patches), "base_version": 0}
        self._call("/init_weight_transfer_engine", {"init_info": info})
        self._transfer(count)
        self._clear_patches()

    def _clear_patches(self) -> None:
        shutil.rmtree(self._patches, ignore_errors=True)
        self._patches.mkdir()

    def _transfer(self, number: int) -> None:
        self._may_be_in_transfer = True
        self._call("/start_weight_update")
        self._call("/update_weights", {"update_info": {"version": number}})
        self._call("/finish_weight_update", {})
        self._may_be_in_transfer = False

    def _finish(self, manifest: Manifest, keeps_caches: bool) -> None:
        """Drop the prefixes that the old weights computed, and label the new weights."""
        give_up_at = time.monotonic() + CACHE_PATIENCE_S
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        while not keeps_caches and self._call(route).get("success") is not True:
            if time.monotonic() >= give_up_at:
                raise Unavailable("vLLM could not reset its prefix cache")
            time.sleep(0.1)
        self._call("/update_weight_version", {"new_version": label_of(manifest)})

    def label(self) -> str:
        return str(self._get("/weight_info").get("weight_version"))

    def _drain(self) -> None:
        if self._settings.drain_s:
            with suppress(Overdue):
                self._call("/pause?mode=wait", timeout_s=self._settings.drain_s)
                return
        self._abort()

    def _suspend(self) -> None:
        # Clearing the cache sends the running requests back to the queue, to be recomputed.
        self._call("/pause?mode=keep&clear_cache=true")

    def _freeze(self) -> None:
        self._call("/pause?mode=keep&clear_cache=false")

    def _abort(self) -> None:
        self._call("/pause?mode=abort")

    def _resume(self) -> None:
        self._call("/resume")

    def _count(self) -> Counters:
        names = "vllm:time_to_first_token_seconds_count", "vllm:num_preemptions_total"
        return Counters(*self._metrics(*names))

    def _lacks(self) -> frozenset[str]:
        remedy = "restart vLLM with --logprobs-mode processed_logprobs"
        if not (other := _OTHER_LOGPROBS.get(self._model["logprobs_mode"])):
            raise BadInput(f"vLLM gives logits in place of logprobs, so it cannot work; {remedy}")
        if other == "processed_logprobs":
            log.warning("most jobs that have a temperature will go to others; %s", remedy)
        is_capped = 0 <= self._model["max_logprobs"] < MAX_TOP_LOGPROBS
        return _LACKS | {other} | ({"alternatives"} if is_capped else set())

    def body(self, ask: Ask) -> Json:
        top_count = ask.request.top_count
        if ask.order:
            # The node itself ends a choice at any stop token. These only spare vLLM a few steps.
            greedy = ask._replace(request=_GREEDY, ends=ask.ends[:_MOST_STOP_TOKENS])
            sampling = greedy.sampling() | {"vllm_xargs": {orders.FIELD: ask.order.encode()}}
            top_count = top_count + 1 if top_count else 0
        else:
            sampling = ask.sampling() | {"seed": ask.seed, "min_tokens": ask.min_tokens}
        return sampling | {
            "prompt": ask.ids,
            "max_tokens": ask.max_tokens,
            "logprobs": top_count,
            "cache_salt": ask.cache_salt,
            "stream": True,
            "watermarking": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,  # releases before 0.33 ignore it
        }

    def read(self, event: Json, seen: int) -> Chunk:
        tokens, labels = [], None
        for choice in event["choices"]:
            scores, labels = choice.get("logprobs"), labels_of(choice.get("weight_versions"))
            for at, token in enumerate(choice["token_ids"] or ()):
                tops = (scores["top_logprobs"][at] if scores else None) or {}
                top = {int(name.removeprefix("token_id:")): value for name, value in tops.items()}
                logprob = scores["token_logprobs"][at] if scores else None
                if self.is_seeded:
                    logprob = top[token] = orders.logprob_in(top[token])
                tokens.append(Drawn(token, logprob, top))
        return Chunk(tokens, labels)
