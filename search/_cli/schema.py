"""`yolosweep schema` prints the sweep file's JSON Schema, with which editors complete and check keys."""

import json
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from search._cli.key_descriptions import DESCRIPTIONS
from search._core.config import RecipeUse, Sweep
from search._core.key_types import Keys
from trainers._api.settings import Optimizer
from trainers._backends import BACKENDS

Schema = dict[str, Any]

# Pydantic would describe these bounds by its own names, wherever they follow a validator.
_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_DURATION = {"type": "string", "pattern": r"^([0-9]+(\.[0-9]+)?\s*[smhd]\s*)+$", "examples": ["90s", "45m", "2h"]}
_VALUE = {"type": ["number", "string", "boolean"]}
_SPAN = {
    "type": "object",
    "properties": {"low": {"type": "number"}, "high": {"type": "number"}, "log": {"type": "boolean"}},
    "required": ["low", "high"],
    "additionalProperties": False,
}


def main() -> None:
    print(schema_text(), end="")


def schema_text() -> str:
    has_command = {"properties": {"trainer": {"const": "command"}}, "required": ["trainer"]}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "yolosweep sweep file",
        **_section(Sweep, ""),
        "if": has_command,
        "then": {"required": ["command", "recipe", "goal"]},
        "else": {"required": ["cfg", "data"]},
    }
    return json.dumps(schema, indent=2) + "\n"


def _section(keys: type[Keys], prefix: str) -> Schema:
    properties = {}
    for name, field in keys.model_fields.items():
        # A key with nothing after it takes its default.
        forms = [*_forms(prefix + name, field), {"type": "null"}]
        properties[name] = {"description": DESCRIPTIONS[prefix + name], "anyOf": forms}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _forms(key: str, field: FieldInfo) -> list[Schema]:
    """Returns each form in which a key may be written. That can differ from its type, as `2h` does from a float."""
    match key:
        case "trainer":
            return [{"enum": list(BACKENDS)}]
        case "recipe":  # Its other keys are the trainer's own.
            return [_section(RecipeUse, "recipe.") | {"additionalProperties": True}, {"type": "string"}]
        case "command":
            return [{"type": "array", "items": _VALUE, "minItems": 1}]
        case "search.params":
            return [{"type": "object", "additionalProperties": {"anyOf": [*_one_or_more(_VALUE), _SPAN]}}]
        case "search.gpus" | "search.global_batch" | "search.subdivisions":
            return _one_or_more({"type": "integer", "minimum": 1})
        case "search.optimizer":
            return _one_or_more({"enum": list(get_args(Optimizer))})
        case "devices":
            return _one_or_more({"type": "integer", "minimum": 0})
        case "changes_speed":
            return [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
        case "name":
            return [{"type": ["string", "number"]}]
        case "notify":
            return [{"type": "string"}]
        case "cache":
            return [{"const": 0}, {"type": "string", "pattern": r"^[0-9.]+\s*[MGTmgt][Ii]?[Bb]$"}]
        case "budget.time" | "goal.max_train_time":
            return [_DURATION]
        case "recovery.checkpoint_interval" | "recovery.stall_timeout" | "recovery.wait_for_devices":
            return [_DURATION]
    kind = (get_args(field.annotation) or (field.annotation,))[0]
    if isinstance(kind, type) and issubclass(kind, Keys):
        return [_section(kind, f"{key}.")]
    typed = TypeAdapter(field.rebuild_annotation()).json_schema()
    forms = (form for form in typed.get("anyOf", [typed]) if form != {"type": "null"})
    return [{_KEYWORDS.get(word, word): value for word, value in form.items()} for form in forms]


def _one_or_more(item: Schema) -> list[Schema]:
    return [item, {"type": "array", "items": item, "minItems": 1}]
