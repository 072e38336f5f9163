"""Stand-ins for vLLM 0.35.0 and SGLang 1.0.1, which follow the rules in their source.

vLLM's also has the shapes that a real vLLM 0.32.0 gave in scripts/check/vllm.py.

They load real files with the safetensors library, and refuse unknown routes and fields. What a real
engine would suffer in silence, such as an update under a running request, goes into `faults`.
scripts/check/engine_routes.py compares their routes, fields, defaults and keys with the source.
"""

import inspect
import json
import queue
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import GeneratorType
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import safetensors


def read_tensors(path):
    return {
        name: (info["dtype"], list(info["shape"]), bytes(info["data"]))
        for name, info in safetensors.deserialize(path.read_bytes())
    }


def read_weights(folder):
    shards = list(Path(folder).glob("*.safetensors"))
    if (index := Path(folder, "model.safetensors.index.json")).exists():
        named = json.loads(index.read_text())["weight_map"].values()
        shards = [shard for shard in shards if shard.name in named]
    if not shards:
        raise Refused(f"no weights in {folder}")
    return {name: t for shard in shards for name, t in read_tensors(shard).items()}


def version_in(label):
    return 99 if label == "default" else int(label[1:].partition("-")[0])


def logprob_after(readers):
    """A stand-in's logprob shows which version read each token before the one that it draws."""
    return -1 - sum(readers) / 1024


class Stream:
    """A request that continues its prompt with the ids that follow the last one."""

    def __init__(self, ids, count, salt):
        self.ids, self.count, self.salt = ids, count, salt
        self.readers, self.drawn, self.preemptions = [], [], 0
        self.chunks = queue.SimpleQueue()  # how many tokens are drawn, and why it ended

    def weight_versions(self):
        return [{"version": v, "start": n, "end": n + 1} for n, (_, _, v) in enumerate(self.drawn)]


class Refused(Exception):
    def __init__(self, message, status=500):
        self.message, self.status = message, status


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class StandIn:
    """A method `get_x` or `post_x` is the route /x, and its parameters are the route's fields."""

    port = 0

    def __init__(self, folder):
        self.original = folder
        self.faults, self.calls = [], []
        self.rejects = lambda weights: False  # such a load fails halfway
        self.broken_routes = set()
        self.idle = threading.Event()  # cleared while a request is in flight
        self.aborts = 0
        self.context, self.bodies, self.streams = 4096, [], []
        self.steps_left = None  # a number holds the streams back, until a test raises it
        self.read_count = 0  # of all the tokens that it has read for streams
        self._lock = threading.RLock()
        self.restart()
        self._server = _Server(("127.0.0.1", self.port), self._handler())
        self._server.service_actions = self._step
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.002], daemon=True).start()

    def restart(self, folder=None):
        self.path = folder or self.original
        self.weights, self.label = read_weights(self.path), "default"
        self.paused, self.cached = False, None
        self.frozen = False  # whether a request in flight is stopped between two tokens
        self.request_cache = None  # the weights that computed that request's keys and values
        self.idle.set()
        self.started_on, self.prefixes = self.path, {}  # the version that read each salt's prompts
        self.first_tokens = self.preemptions = 0
        self._end_streams()

    def _step(self):
        with self._lock:
            if self.frozen or self.steps_left == 0 or not self.streams:
                return
            self.steps_left = self.steps_left and self.steps_left - 1
            for stream in self.streams[:]:
                self._draw(stream)

    def _draw(self, stream):
        version, unread = (
            version_in(self.label),
            len(stream.ids) + len(stream.drawn) - len(stream.readers),
        )
        cached = version if stream.drawn else self.prefixes.setdefault(stream.salt, version)
        stream.readers += [cached] * (unread - 1) + [version]
        self.read_count += unread
        self.first_tokens += not stream.drawn
        token = (stream.ids[-1] + 1 + len(stream.drawn)) % 256
        stream.drawn.append((token, logprob_after(stream.readers), self.label))
        if is_last := len(stream.drawn) == stream.count:
            self.streams.remove(stream)
        stream.chunks.put((len(stream.drawn), "length" if is_last else None, stream.preemptions))

    def _stream(self, ids, count, salt):
        """Yields the stream, the tokens so far, the finish reason and its count of preemptions."""
        stream, finish = Stream(ids, count, salt), None
        while self.paused:
            time.sleep(0.002)
        with self._lock:
            self.streams.append(stream)
        try:
            while not finish:
                count, finish, preemptions = stream.chunks.get()
                yield stream, stream.drawn[:count], finish, preemptions
        finally:
            with self._lock:
                self.streams = [each for each in self.streams if each is not stream]

    def _end_streams(self):
        with self._lock:
            for stream in self.streams:
                stream.chunks.put((len(stream.drawn), "abort", stream.preemptions))
            self.streams = []

    def preempt(self):
        """It runs out of memory, so the newest weights will read every stream again."""
        with self._lock:
            for stream in self.streams:
                stream.readers, stream.preemptions = [], stream.preemptions + 1
                self.preemptions += 1

    def pause(self, *, freezes):
        with self._lock:
            self.paused, self.frozen = True, freezes

    def wait_until_idle(self):
        self.idle.wait()
        while self.streams:
            time.sleep(0.002)

    def close(self):
        self._end_streams()
        self._server.shutdown()
        self._server.server_close()

    def generate(self):
        """The weights behind an answer. A prefix cache remembers those that filled it."""
        assert not self.paused
        self.cached = self.cached or self.weights
        return self.cached

    def start_request(self):
        self.request_cache = self.generate()
        self.first_tokens += 1
        self.idle.clear()

    def finish_request(self):
        self.request_cache = None
        self.idle.set()

    def abort(self):
        self.aborts += not self.idle.is_set()
        self.finish_request()
        self._end_streams()

    def resume(self):
        if "half" in self.weights:
            self.faults.append("resumed on broken weights")
        if self.request_cache not in (None, self.weights):
            self.faults.append("a request went on with an older version's cache")
        self.paused = self.frozen = False
        if not self.idle.is_set():
            self.request_cache = self.generate()

    def load(self, weights):
        if not ((self.idle.is_set() and not self.streams) or self.frozen):
            self.faults.append("weights changed under a running request")
        if self.rejects(weights):
            self.weights = {**self.weights, min(weights): weights[min(weights)], "half": "loaded"}
            raise Refused("CUDA out of memory")
        self.weights = dict(weights)

    def call(self, method, target, body, authorization):
        url = urlsplit(target)
        route = getattr(self, method + url.path.replace("/", "_"), None)
        self.authorize(url.path, authorization)
        if not route or url.path in self.broken_routes:
            raise Refused("Not Found", 404)
        self.calls.append(url.path)
        fields = json.loads(body) if body else {}
        if "stream" in fields:
            self.bodies.append(fields)
        in_query = getattr(route, "takes_query", False)
        lacks_body = self.needs_body and method == "post" and not body
        if lacks_body or (fields if in_query else url.query):
            raise Refused("fields in the wrong place", 422)
        fields = dict(parse_qsl(url.query)) if in_query else fields
        try:
            inspect.signature(route).bind(**fields)
        except TypeError as error:
            self.faults.append(f"{url.path}: {error}")
            raise Refused(str(error), 422) from None
        return route(**fields)

    def _handler(self):
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                key = self.headers.get("Authorization")
                try:
                    status, reply = 200, engine.call(self.command.lower(), self.path, body, key)
                except Refused as refusal:
                    status, reply = refusal.status, {"success": False, "message": refusal.message}
                try:
                    self.send_response(status)
                    if isinstance(reply, GeneratorType):
                        self.stream(reply)
                    else:
                        self.end_headers()
                        self.wfile.write(
                            (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                        )
                except ConnectionError:
                    pass

            def stream(self, events):
                self.send_header("Content-Type", "text/event-stream; charset=utf-8")
                self.end_headers()
                with closing(events):
                    for event in events:
                        self.wfile.write(
                            f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
                        )
                self.wfile.write(b"data: [DONE]\n\n")

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        return Handler


def query(route):
    route.takes_query = True
    return route


_INSPECTION = """LlamaForCausalLM()(
  (model): LlamaModel()(
    (embed_tokens): VocabParallelEmbedding(embedding_dim={hidden_size}, org_vocab_size={vocab_size})
    (layers): ModuleList()(
      (0-{last}): {num_hidden_layers} x LlamaDecoderLayer()(
"""


class FakeVllm(StandIn):
    needs_body = False

    def __init__(self, folder, sparse=False):
        self.sparse, self.plannable, self.cache_refusals = sparse, True, 0
        self.logprobs_mode, self.has_weight_versions = "processed_logprobs", True
        self.options, self.cache_dtype = {"quantization": None, "hf_overrides": {}}, "auto"
        self.model_name = None  # what it was started on, if that is not an absolute path
        super().__init__(folder)

    def authorize(self, path, authorization):
        """Its --api-key guards none of these routes."""

    def restart(self, folder=None):
        super().restart(folder)
        self.init = self.copy = None
        self.copy_version = self.loaded_version = 0
        self.updating = False

    def load(self, weights):
        if not self.paused:
            self.faults.append("weights changed while not paused")
        super().load(weights)

    @query
    def get_server_info(self, config_format="text"):
        if config_format != "json":
            return {"vllm_config": "model='...'"}
        transfer = {"backend": "sparse_disk"} if self.sparse else None
        model = {
            "model": self.model_name or str(self.started_on),
            "max_model_len": self.context,
            "max_logprobs": 20,
            "logprobs_mode": self.logprobs_mode,
        }
        scheduler = {"max_num_seqs": 128, "stream_interval": 1}
        parts = {"model_config": model | self.options, "scheduler_config": scheduler}
        parts["cache_config"] = {"cache_dtype": self.cache_dtype}
        return {"vllm_config": parts | {"weight_transfer_config": transfer}}

    def get_metrics(self):
        labels = '{engine="0",model_name="m"}'
        return (
            f"vllm:num_preemptions_total{labels} {self.preemptions:.1f}\n"
            f"vllm:num_preemptions_created{labels} 1.798784311148535e+09\n"
            f"vllm:time_to_first_token_seconds_count{labels} {self.first_tokens:.1f}\n"
        )

    def post_v1_completions(self, prompt, max_tokens, temperature, stop_token_ids, cache_salt, **_):
        if len(prompt) + max_tokens > self.context or temperature > 2 or len(stop_token_ids) > 128:
            raise Refused("past one of its limits", 400)
        return self._completions(self._stream(prompt, max_tokens, cache_salt))

    def _completions(self, chunks):
        with closing(chunks):
            for stream, drawn, finish, _ in chunks:
                new = [] if finish == "abort" else drawn[-1:]
                tops = [{f"token_id:{n}": value, "token_id:0": -9999.0} for n, value, _ in new]
                choice = {
                    "text": "\u2028",  # it ends a line for Python, but not in an event stream
                    "token_ids": [n for n, _, _ in new],
                    "logprobs": {"token_logprobs": [v for _, v, _ in new], "top_logprobs": tops},
                    "finish_reason": finish,
                }
                if finish and self.has_weight_versions:
                    choice["weight_versions"] = stream.weight_versions()
                yield {"choices": [choice]}

    def get_weight_info(self):
        return {"weight_version": self.label}

    def get_is_paused(self):
        return {"is_paused": self.paused}

    @query
    def post_pause(self, mode="abort", clear_cache="true"):
        self.pause(freezes=mode == "keep")
        {"abort": self.abort, "wait": self.wait_until_idle, "keep": lambda: None}[mode]()
        if clear_cache == "true":
            self.preempt()
            self.cached = self.request_cache = None
        return {"status": "paused"}

    def post_resume(self):
        if self.updating:
            self.faults.append("resumed during an update")
        self.resume()
        return {"status": "resumed"}

    def post_update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True, "new_version": new_version}

    @query
    def post_reset_prefix_cache(self, reset_running_requests="false", reset_external="false"):
        if reset_running_requests == "true":
            self.request_cache = None
        if self.request_cache or self.cache_refusals:
            self.cache_refusals = max(0, self.cache_refusals - 1)
            return {"success": False}
        self.cached = None
        return {"success": True}

    def post_collective_rpc(self, method, kwargs={}):  # noqa: B006
        if method == "get_model_inspection":
            config = json.loads(Path(self.started_on, "config.json").read_text())
            return {"results": [_INSPECTION.format(**config, last=config["num_hidden_layers"] - 1)]}
        assert (method, list(kwargs)) == ("reload_weights", ["weights_path"])
        self.path = kwargs["weights_path"]
        self.load(read_weights(self.path))
        return {"results": [None]}

    def post_init_weight_transfer_engine(self, init_info):
        self._need_transfer_engine()
        assert set(init_info) == {"patch_dir", "base_version"}
        if self.init is None:
            self.loaded_version = init_info["base_version"]
        elif init_info["base_version"] != self.init["base_version"]:
            raise Refused("this server started from another version")
        if not self.plannable:
            raise Refused("sparse_disk needs the default loader")
        self.init, self.copy = init_info, None
        return {"message": "Weight transfer initialized"}

    def _need_transfer_engine(self):
        if not self.sparse:
            self.faults.append("weight transfer is not configured")
            raise Refused("Weight transfer not configured")

    def post_start_weight_update(self):
        self._need_transfer_engine()
        if self.updating:
            raise Refused("a weight update is already active")
        self.updating = True
        return {"message": "Weight update started"}

    def post_update_weights(self, update_info):
        was_updating, self.updating = self.updating, False  # a failure ends the session
        (version,) = update_info.values()
        if not (was_updating and self.init and "version" in update_info):
            raise Refused("not started, or not initialized")
        if version < max(self.loaded_version, self.copy_version if self.copy else 0):
            raise Refused("versions only move forward")
        if not self.copy:
            self.copy, self.copy_version = read_weights(self.path), self.init["base_version"]
        while self.copy_version < version:
            self.copy_version += 1
            self._apply(Path(self.init["patch_dir"], f"patch-{self.copy_version:012d}.safetensors"))
        self.load(self.copy)
        self.loaded_version, self.updating = version, True
        return {"message": "Weights updated"}

    def post_finish_weight_update(self):
        if not self.updating:
            raise Refused("finish_weight_update without a matching start_weight_update")
        self.updating = False
        return {"message": "Weight update finished"}

    def _apply(self, path):
        if not path.exists():
            raise Refused(f"{path} is missing")
        raw, tensors = path.read_bytes(), read_tensors(path)
        metadata = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"]
        assert metadata["format"] == "sparse_disk/1"
        used = {}
        for entry in json.loads(metadata["patches"]):
            group, count = entry["group"], entry["count"]
            dtype, shape, data = self.copy[entry["name"]]
            index_type, length, indices = tensors[f"{group}.indices"]
            assert (index_type, entry["shape"]) == ("I32", shape)
            assert tensors[f"{group}.values"][:2] == (dtype, length)
            words = np.frombuffer(data, f"<u{len(data) // int(np.prod(shape))}").copy()
            part = slice(start := used.get(group, 0), start + count)
            where, used[group] = np.frombuffer(indices, "<i4")[part], start + count
            assert len(where) == count and where[0] >= 0 and (np.diff(where) > 0).all()
            words[where] = np.frombuffer(tensors[f"{group}.values"][2], words.dtype)[part]
            self.copy[entry["name"]] = dtype, shape, words.tobytes()
        assert all(tensors[f"{group}.indices"][1] == [count] for group, count in used.items())


class FakeSglang(StandIn):
    needs_body = True
    ADMIN_ROUTES = "/pause_generation", "/continue_generation", "/update_weights_from_disk"

    def __init__(self, folder, admin_key=None, api_key=None):
        self.admin_key, self.api_key = admin_key, api_key
        self.options = {  # as it was started
            "model_path": str(folder),
            "speculative_algorithm": None,
            "speculative_draft_model_path": None,
            "hicache_storage_backend": None,
            "enable_lmcache": False,
            "enable_unified_cache_external_linker": False,
            "disaggregation_mode": "null",
            "enable_metrics": True,
            "disable_overlap_schedule": True,
            "stream_interval": 1,
            "pp_size": 1,
        }
        self.is_incremental, self.has_original_logprobs = True, False
        super().__init__(folder)

    def authorize(self, path, authorization):
        if path in self.ADMIN_ROUTES and not self.admin_key:
            raise Refused("This endpoint requires admin API key", 403)
        key = self.admin_key if path in self.ADMIN_ROUTES else self.api_key
        if key and authorization != f"Bearer {key}":
            raise Refused("Unauthorized", 401)

    def get_model_info(self):
        return {"model_path": str(self.path), "weight_version": self.label}

    def get_server_info(self):
        return self.options | {"max_req_input_len": self.context}

    def get_metrics(self):
        name = "sglang:time_to_first_token_seconds_count"
        return f'{name}{{model_name="m"}} {self.first_tokens:.1f}\n' if self.first_tokens else ""

    def post_generate(self, input_ids, sampling_params, cache_salt, stream, **_):
        if len(input_ids) > self.context:
            raise Refused("The input is longer than the maximum allowed length", 400)
        if not stream:  # the node's probe, which a test never holds back
            self.first_tokens += 1
            gap = 1 / (1 if self.has_original_logprobs else sampling_params["temperature"])
            return self._generated([(1, -1.0, self.label)], 1, "length", 0, -1 - gap)
        return self._generate(
            self._stream(input_ids, sampling_params["max_new_tokens"], cache_salt)
        )

    def _generate(self, chunks):
        with closing(chunks):
            for stream, drawn, finish, preemptions in chunks:
                new = drawn[-1:] if self.is_incremental else drawn
                event = self._generated(new, len(drawn), finish, preemptions, None)
                if finish:
                    event["meta_info"]["weight_versions"] = stream.weight_versions()
                yield event

    def _generated(self, drawn, total, finish, preemptions, second):
        meta = {
            "completion_tokens": total,
            "num_retractions": preemptions,
            "finish_reason": finish and {"type": finish},
            "output_token_logprobs": [[value, n, None] for n, value, _ in drawn],
            "output_top_logprobs": [[[v, n, None], [second, 0, None]] for n, v, _ in drawn],
        }
        return {"output_ids": [n for n, _, _ in drawn], "meta_info": meta}

    def post_pause_generation(self, mode="abort"):
        self.pause(freezes=mode != "abort")
        if mode == "abort":
            self.abort()
        elif mode == "retract":
            self.request_cache = None
            self.preempt()
        return {"status": "ok"}

    def post_continue_generation(self):
        self.resume()
        return {"status": "ok"}

    def post_update_weights_from_disk(self, model_path, weight_version=None, flush_cache=True):
        if not self.paused:
            self.wait_until_idle()  # its writer lock
        try:
            self.load(read_weights(model_path))
        except Refused as refusal:
            self.load(read_weights(self.path))
            raise Refused(f"{refusal.message}. Rolled back to original weights.", 400) from None
        if flush_cache and self.request_cache:
            raise Refused("Weights were updated, but the cache was not flushed", 400)
        self.path, self.label = model_path, weight_version or self.label
        self.cached = None if flush_cache else self.cached
        return {"success": True, "message": "Succeeded", "num_paused_requests": 0}
