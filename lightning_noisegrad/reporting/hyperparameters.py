"""Selecting the hyper-parameters that are safe to show in a report: short plain values, no credentials."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

_MAX_STRING_LENGTH = 40
_MAX_LIST_LENGTH = 200  # characters of the formatted list

# A word of a name that marks every value under it as a credential, also where it is joined: "dbpassword".
_SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|passcode|pwd|secret|credential)s?|pw|creds?"
    r"|.*(api|access|auth|private|secret|license|ssh|hf|hub|wandb|github|bearer|session)(key|token)s?"
)
# Words that also occur in ordinary names, such as `max_tokens` and `key_dim`. They hide only text, and an
# integer if they end the name in the singular.
_AMBIGUOUS_WORD = re.compile(
    r"(token|key|cookie|webhook|login|api)s?|pass|o?auth|authorization|authentication|bearer|jwt|pat|dsn|sas"
)
# Words that make a following "token" or "key" a vocabulary entry, a dict key or a count: `pad_token`.
_HARMLESS_QUALIFIER = re.compile(
    r"pad|eos|bos|unk|sep|cls|mask|special|stop|image|label|input|output|target|text|feature|metric|monitor"
    r"|sort|max|min|num|n|forward|backward|low|high"
)
_CREDENTIAL_VALUE = re.compile(
    r"""
    ://[^/]*@ | [?&]\w+= | \w:[^\s:@]+@\w                    # a login or a query in a URL
    | (?i:(passw(or)?d|pwd|secret|token|key)\s*[=:])         # a connection string or a header
    | (?i:--[\w-]*(password|secret|token|key)\b)             # a command line
    | (?i:\b(bearer|basic)\s\S{12}) | -----BEGIN
    | \b(hf_|[sprw]k[-_]|gh[pousr]_|github_pat_|npm_)([a-z]+[-_])?[A-Za-z0-9]{16}  # providers' prefixes
    | \b(glpat-|xox[a-z]-|pypi-Ag|AKIA|ASIA|AIza|eyJ)[\w-]{12}
    | [0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}     # a UUID
    | (?=[A-Za-z]*[0-9])[A-Za-z0-9]{24} | [0-9a-fA-F]{20}    # a long random string
    | ^(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])[A-Za-z0-9+/=]{40}$  # base64
    """,
    re.VERBOSE,
)


def filter_hyperparameters(hyperparameters: Any, prefix: str = "") -> dict[str, Any]:
    """Return the hyper-parameters that may be shared, as JSON values under flattened names such as "a.b".

    Numbers, booleans, None and strings of up to 40 characters are kept, and short lists of them are
    formatted as strings. Other objects are left out, and so is a value whose name or form suggests a
    credential.

    Args:
        hyperparameters: A mapping or a namespace, which may be nested.
        prefix: The text before each name. Its words count as part of the name.

    >>> filter_hyperparameters({"max_tokens": 128, "hub": {"token": "abc"}, "layers": ["query", "value"]})
    {'max_tokens': 128, 'layers': "['query', 'value']"}
    """
    entries = hyperparameters if isinstance(hyperparameters, Mapping) else vars(hyperparameters)
    shown: dict[str, Any] = {}
    for key, raw_value in entries.items():
        name = f"{prefix}{key}"
        words = _split_into_words(name)
        if any(map(_SECRET_WORD.fullmatch, words)):
            continue
        if isinstance(raw_value, Mapping | Namespace | SimpleNamespace):
            shown |= filter_hyperparameters(raw_value, f"{name}.")
            continue
        value = _to_builtin_value(raw_value)
        if not _is_shareable(value, words):
            continue
        if isinstance(value, str | list | tuple):
            value = str(value)
        if not isinstance(value, str) or len(value) <= _MAX_LIST_LENGTH:
            shown[name] = value
    return shown


def _split_into_words(name: str) -> list[str]:
    """Return the lowercase words of a name in any case style: "wandbAPIKey2" has wandb, api and key."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _to_builtin_value(value: Any) -> Any:
    """Convert NumPy values to Python's, and short collections other than tuples to lists."""
    if isinstance(value, np.floating):
        return float(str(value))  # `item()` would show a float32 0.1 as 0.10000000149.
    if isinstance(value, np.integer | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return _to_builtin_value(value[()])
    is_collection = isinstance(value, Sequence | Set | np.ndarray)
    if not is_collection or isinstance(value, str | bytes | bytearray):
        return value
    if len(value) > _MAX_LIST_LENGTH:
        return object()
    items = [_to_builtin_value(item) for item in value]
    if isinstance(value, Set):
        items.sort(key=str)  # The order of a set differs between processes.
    return tuple(items) if isinstance(value, tuple) else items


def _is_shareable(value: Any, name_words: list[str]) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_shareable(item, name_words) for item in value)
    if isinstance(value, bool | float | None):
        return True
    suspicious_words = [
        word
        for qualifier, word in pairwise(["", *name_words])
        if _AMBIGUOUS_WORD.fullmatch(word) and not _HARMLESS_QUALIFIER.fullmatch(qualifier)
    ]
    if isinstance(value, int):
        if not suspicious_words or name_words[-1] not in suspicious_words:
            return True
        return name_words[-1] in ("tokens", "keys")
    if isinstance(value, str):
        is_short = len(value) <= _MAX_STRING_LENGTH
        return is_short and not suspicious_words and not _CREDENTIAL_VALUE.search(value)
    return False
