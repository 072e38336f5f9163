"""The part of rl_clients.py that runs in the clients' environment: `rl_calls.py CLIENT URL...`.

The first URL is the gateway's. The model is in ./caller, and ./CLIENT is being watched.
"""

import asyncio
import dataclasses
import shutil
import sys
import typing
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse

import httpx
import typing_extensions
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

QUESTION = [{"role": "user", "content": "Code of a?"}]
TOOLS = [{"type": "function", "function": {"name": "codes_find"}}]
CALL = '{"name": "codes_find", "arguments": {"key": "a"}}'
tokenizer = AutoTokenizer.from_pretrained("caller")
PROMPT = tokenizer.apply_chat_template(
    QUESTION, tools=TOOLS, add_generation_prompt=True, tokenize=False
)


def card(url: str) -> dict:
    return httpx.get(f"{url}/models").json()["data"][0]


def save_step(folder: Path, step: int) -> Path:
    """The weights alone, a little changed."""
    weights = load_file("caller/model.safetensors")
    weights["model.norm.weight"] *= 1 + step / 1000
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder.absolute()


async def verifiers(urls: list[str]) -> None:
    """A turn that extends the last one's tokens, and a prompt that is too long."""
    from openai import AsyncOpenAI, BadRequestError
    from renderers import OverlongPromptError, Qwen3Renderer
    from renderers.client import generate
    from verifiers.v1.harnesses.utils.compaction import is_context_overflow

    renderer = Qwen3Renderer(tokenizer)
    for url in urls:
        asking = {"client": AsyncOpenAI(base_url=url, api_key="none"), "renderer": renderer}
        asking |= {"model": "caller", "messages": QUESTION, "cache_salt": "1"}
        first = await generate(**asking, sampling_params={"max_tokens": 4})
        turn = first["prompt_ids"], first["completion_ids"]
        ids = renderer.bridge_to_next_turn(*turn, [{"role": "tool", "content": "47"}]).token_ids
        sampling = {"max_tokens": 4, "routed_experts_prompt_start": sum(map(len, turn)) - 1}
        second = await generate(**asking, prompt_ids=ids, sampling_params=sampling)
        assert len(second["completion_logprobs"]) == len(second["completion_ids"]) > 0

        # The client itself refuses what is past the context, and we refuse what just fills it.
        context, errors = card(url)["max_model_len"], []
        for length in (context + 1, context):
            try:
                await generate(**asking, prompt_ids=[1] * length)
            except (OverlongPromptError, BadRequestError) as error:
                errors.append(error)
        assert isinstance(errors[0], OverlongPromptError) and is_context_overflow(errors[1])


async def prime_rl(urls: list[str]) -> None:
    from prime_rl.configs.shared import ClientConfig
    from prime_rl.utils.client import InferencePool
    from renderers import DefaultRendererConfig
    from verifiers.v1.clients.train import TrainClient
    from verifiers.v1.dialects import ChatDialect
    from verifiers.v1.types import SamplingConfig

    kind = {"train_client_type": "renderer", "renderer_config": DefaultRendererConfig()}
    pools = [InferencePool(ClientConfig(base_url=url), "caller", **kind) for url in urls]
    extras = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": "0"}
    sampling = SamplingConfig.model_validate(
        {"temperature": 0.8, "top_p": 1.0, "logprobs": True, "max_tokens": 8, "extra_body": extras}
    )
    for step in (0, 3):
        folder = save_step(Path(f"prime_rl/broadcasts/step_{step}"), step)
        (folder / "STABLE").touch()
        for url, pool in zip(urls, pools, strict=True):
            await pool.wait_for_ready("caller")
            await pool.update_weights(folder, step=step)
            assert card(url)["step"] == step
            body = {"model": "caller", "messages": QUESTION}
            client = TrainClient(pool.train_client)
            tokens = (await client.get_response(ChatDialect(), body, sampling, "episode")).tokens
            assert len(tokens.completion_logprobs) == len(tokens.completion_ids) > 0


async def skyrl(urls: list[str]) -> None:
    typing.TypedDict = typing_extensions.TypedDict  # as in Python 3.12, which SkyRL needs
    from skyrl.backends.skyrl_train.inference_servers import remote_inference_client

    sampling = {"min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True}
    sampling |= {"max_tokens": 80, "temperature": 0.1, "top_p": 1.0, "top_k": -1, "min_p": 0.0}
    sampling |= {"logprobs": 1, "stop": None}
    for url in urls:
        root = url.removesuffix("/v1")
        client = remote_inference_client.RemoteInferenceClient(root, [root], 1, "caller")
        batch = {"prompt_token_ids": [tokenizer.encode(PROMPT)] * 2, "session_ids": ["a", "b"]}
        made = await client.generate(batch | {"sampling_params": sampling, "cache_salt": "0"})
        assert all(CALL in text for text in made["responses"]), made
        assert list(map(len, made["response_logprobs"])) == list(map(len, made["response_ids"]))
        await client.pause_generation()
        await client.resume_generation()
        await client.finish_session("a")
        await client.teardown()


async def slime(urls: list[str]) -> None:
    """SGLang and a GPU are stood in for, as its engine's class needs them only to launch one."""
    kept = "host", "port", "node_rank", "enable_memory_saver"
    server_args = dataclasses.make_dataclass("ServerArgs", kept)
    sys.modules["sglang.srt.server_args"] = SimpleNamespace(ServerArgs=server_args)
    sys.modules["sglang.srt.utils"] = SimpleNamespace(kill_process_tree=None)
    from slime.backends.sglang_utils import external
    from slime.backends.sglang_utils.sglang_engine import SGLangEngine
    from slime.rollout import sglang_rollout
    from slime.utils import accelerator
    from slime.utils.http_utils import init_http_client
    from slime.utils.types import Sample

    accelerator.resolve_visible_device_id = int
    args = Namespace(hf_checkpoint="caller", seed=0, num_gpus_per_node=1, rollout_external=True)
    vars(args).update(
        dict.fromkeys(["sglang_dp_size", "sglang_pp_size", "sglang_ep_size", "rollout_top_p"], 1)
        | dict.fromkeys(["offload_rollout", "use_rollout_routing_replay", "fp16", "ci_test"], False)
        | dict.fromkeys(["use_distributed_post", "partial_rollout", "rollout_stop"])
        | dict.fromkeys(["rollout_stop_token_ids", "sglang_speculative_algorithm"])
        | {"rollout_temperature": 0.1, "rollout_top_k": -1, "rollout_max_response_len": 80}
        | {"rollout_skip_special_tokens": False, "sglang_server_concurrency": 8}
    )
    shutil.copytree("caller", folder := Path("slime/weight_v000001"))
    folder = save_step(folder, 1)
    for url in urls:
        address = urlparse(url)
        args.sglang_router_ip, args.sglang_router_port = address.hostname, address.port
        args.rollout_external_engine_addrs = [address.netloc]
        external.apply_external_engine_info_to_args(args)
        (info,) = external.external_engine_infos_from_args(args)
        engine = SGLangEngine(args, 0, base_gpu_id=0, num_gpus_per_engine=info.num_gpus)
        engine.init(**external.external_engine_init_kwargs(info))
        engine.pause_generation()
        engine.flush_cache()
        engine.update_weights_from_disk(str(folder), weight_version="1")
        engine.continue_generation()
        assert card(url)["step"] == 1

        init_http_client(args)
        state = sglang_rollout.GenerateState(args)
        sample = await sglang_rollout.generate(
            args, Sample(prompt=PROMPT), {**state.sampling_params}
        )
        assert sample.status == Sample.Status.COMPLETED and CALL in sample.response, sample
        assert len(sample.rollout_log_probs) == sample.response_length
        await sglang_rollout.abort(args, 0)
        state.reset()


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](sys.argv[2:]))
