"""Reads Ultralytics' training arguments from a benchmark's command line. It imports none of our packages."""

from typing import Any

import yaml


def key_and_value(word: str) -> tuple[str, Any]:
    """Reads `KEY=VALUE`, with the value as YAML."""
    key, _, value = word.partition("=")
    return key, yaml.safe_load(value)
