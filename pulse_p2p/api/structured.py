"""The fields of a request that ask for a grammar, and the grammar that they mean."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

MAX_GRAMMAR_CHARS = 256 << 10
# A forced call is in Hermes' format, the commonest. These marks are single tokens in some models.
CALL_MARKS = {"open": "<tool_call>", "close": "</tool_call>"}
_ANY_OBJECT = {"type": "object"}
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Source(NamedTuple):
    param: str  # the field of the request that it comes from
    format: str  # as llguidance names it
    text: str


class _JsonSchema(Struct, omit_defaults=True):
    schema: dict[str, Any] = field(default_factory=_ANY_OBJECT.copy)


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def source(self) -> Source | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("a response_format of type json_schema needs a `json_schema`")
        schema = self.json_schema.schema if self.json_schema else _ANY_OBJECT
        return Source("response_format", "json", json.dumps(schema))


class StructuredOutputs(Struct, omit_defaults=True, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # in Lark or GBNF
    disable_any_whitespace: bool = False

    def source(self) -> Source | None:
        schema = json.loads(self.json) if isinstance(self.json, str) else self.json
        schemas = ([] if schema is None else [schema]) + ([_ANY_OBJECT] if self.json_object else [])
        given = [
            *(("json", _schema_text(each, self.disable_any_whitespace)) for each in schemas),
            ("regex", self.regex),
            ("choice", None if self.choice is None else json.dumps(self.choice)),
            ("grammar", self.grammar),
        ]
        sources = [Source("structured_outputs", f, text) for f, text in given if text is not None]
        if sources[1:]:
            raise ValueError("structured_outputs may have only one kind of constraint")
        return sources[0] if sources else None


def forced_calls(functions: list[dict[str, Any]], *, allows_several: bool) -> Source:
    """A Lark grammar of calls to these functions. It leaves the `CALL_MARKS` to be defined."""
    lines = [
        "start: call" + (' ("\\n" call)*' if allows_several else ""),
        f'call: open "\\n" ({" | ".join(f"f{n}" for n in range(len(functions)))}) "}}\\n" close',
    ]
    for n, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.get("name"))}, "arguments": '
        schema = _schema_text(function.get("parameters") or _ANY_OBJECT, has_fixed_spacing=True)
        lines += f"f{n}: {json.dumps(head)} arguments{n}", f"arguments{n}: %json {schema}"
    return Source("tool_choice", "calls", "\n".join(lines))


def _schema_text(schema: object, has_fixed_spacing: bool) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return json.dumps(schema | {"x-guidance": _FIXED_SPACING} if has_fixed_spacing else schema)
