"""Prefixing log keys, and escaping them for file names and for MLflow."""

import re


def add_key_prefix(prefix: str, name: str) -> str:
    """Return "<prefix>/<name>", or `name` if `prefix` is empty."""
    return f"{prefix.rstrip('/')}/{name}" if prefix else name


def escape_characters(text: str, allowed: str = r"A-Za-z0-9_-") -> str:
    """Replace each character outside the regex class `allowed` by `_u` and its code point in hex."""
    return re.sub(f"[^{allowed}]", lambda match: f"_u{ord(match[0]):04x}", text)


def to_file_name(key: str) -> str:
    """Return `key` as a file name without a suffix. Slashes become underscores."""
    return escape_characters(key.replace("/", "_"), r"\w-")


def to_mlflow_key(key: str) -> str:
    """Return `key` without the characters that MLflow drops, and as the normalized path that it requires."""
    parts = (escape_characters(part, r"A-Za-z0-9_. -") for part in key.split("/"))
    return "/".join(part if part.strip(".") else f"_{escape_characters(part)}" for part in parts)
