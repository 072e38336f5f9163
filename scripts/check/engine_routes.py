"""Compare the tests' stand-ins for vLLM and SGLang with the engines' source, route by route.

    pip download --no-deps vllm==0.35.0 sglang==1.0.1
    python -m scripts.check.engine_routes vllm-*.whl sglang-*.whl

It checks each route's method, the names, places and defaults of its fields, and which key it needs.
The source is only parsed, never run, so what a route does is not checked.
"""

import argparse
import ast
import inspect
import json
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from zipfile import ZipFile

from tests.engines.stand_ins import FakeSglang, FakeVllm

REQUIRED = inspect.Parameter.empty
# Generating and metrics are defined in other ways. scripts/check/vllm.py runs vLLM's for real.
_ELSEWHERE = {"get_metrics", "post_v1_completions", "post_generate"}
Fields = dict[str, tuple[str, object]]  # by name: "query" or "body", and the default


def nodes(wheel: ZipFile, *patterns: str) -> Iterator[ast.AST]:
    for name in wheel.namelist():
        if any(fnmatch(name, pattern) for pattern in patterns):
            yield from ast.walk(ast.parse(wheel.read(name)))


def handlers(wheel: ZipFile, *patterns: str) -> dict[str, ast.AsyncFunctionDef]:
    """FastAPI's handlers, under the names that the stand-ins give them, such as post_pause."""
    return {
        f"{call.func.attr}_{call.args[0].value[1:]}": node
        for node in nodes(wheel, *patterns)
        if isinstance(node, ast.AsyncFunctionDef)
        for call in node.decorator_list
        if isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Constant)
    }


def default_of(node: ast.expr | None) -> object:
    if isinstance(node, ast.Call):  # Query(default=...)
        node = next((word.value for word in node.keywords if word.arg == "default"), None)
    return ast.literal_eval(node) if node else REQUIRED


def fields_of(handler: ast.AsyncFunctionDef, structs: dict[str, ast.ClassDef]) -> Fields:
    fields: Fields = {}
    arguments, defaults = handler.args.args, handler.args.defaults
    padded = [None] * (len(arguments) - len(defaults)) + defaults
    for argument, default in zip(arguments, padded, strict=True):
        annotation = ast.unparse(argument.annotation)
        if struct := structs.get(annotation.removeprefix("Annotated[").partition(",")[0]):
            members = (line for line in struct.body if isinstance(line, ast.AnnAssign))
            fields |= {line.target.id: ("body", default_of(line.value)) for line in members}
        elif "Body(embed=True)" in annotation:
            fields[argument.arg] = "body", default_of(default)
        elif annotation != "Request":
            fields[argument.arg] = "query", default_of(default)
    for call in ast.walk(handler):  # a handler that parses its own body
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "body.get":
            fields[call.args[0].value] = "body", default_of(call.args[1]) if call.args[1:] else None
    return fields


def differences(route: object, real: Fields) -> Iterator[str]:
    """A stand-in may be stricter than the engine, but never more lenient."""
    place = "query" if getattr(route, "takes_query", False) else "body"
    ours = {p.name: p.default for p in list(inspect.signature(route).parameters.values())[1:]}
    for name, (_, default) in real.items():
        if default is REQUIRED and ours.get(name) is not REQUIRED:
            yield f"{name} is required"
    for name, default in ours.items():
        if name not in real or real[name][0] != place:
            yield f"no field {name} in the {place}"
        elif default is not REQUIRED and str(default).lower() != str(real[name][1]).lower():
            yield f"{name} defaults to {real[name][1]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vllm", type=ZipFile)
    parser.add_argument("sglang", type=ZipFile)
    wheels = parser.parse_args()
    real = {
        FakeVllm: handlers(wheels.vllm, "vllm/entrypoints/rl/*.py", "*/serve/dev/*.py"),
        FakeSglang: handlers(wheels.sglang, "sglang/srt/entrypoints/http_server.py"),
    }
    classes = nodes(wheels.sglang, "sglang/srt/managers/io_struct.py")
    structs = {node.name: node for node in classes if isinstance(node, ast.ClassDef)}
    levels = json.loads(wheels.sglang.read("sglang/srt/utils/auth_levels.json"))
    wrong = 0
    for stand_in, routes in real.items():
        for name in filter(lambda name: name.startswith(("get_", "post_")), dir(stand_in)):
            if name in _ELSEWHERE:
                continue
            method, _, path = name.replace("_", " /", 1).partition(" ")
            found = ["no such route"]
            if name in routes:
                found = [*differences(getattr(stand_in, name), fields_of(routes[name], structs))]
            level = "admin_force" if path in FakeSglang.ADMIN_ROUTES else "normal"
            if stand_in is FakeSglang and levels.get(path) != level:
                found.append(f"its auth level is {levels.get(path)}")
            wrong += bool(found)
            print(f"{stand_in.__name__:10} {method.upper():4} {path:29} {'; '.join(found) or 'ok'}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
