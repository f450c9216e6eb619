"""Finding the tokenizer among the user's objects."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import getattr_static, getclosurevars, isfunction, ismethod, ismodule
from typing import Any

_MAX_SEARCH_DEPTH = 3  # as from a module through its Trainer and the datamodule to the tokenizer


def is_tokenizer(value: Any) -> bool:
    """Return whether `value` has the interface of a Hugging Face tokenizer."""
    if not callable(value) or isinstance(value, type):
        return False
    return getattr_static(value, "model_max_length", None) is not None  # runs no `__getattr__`


def find_tokenizer(*owners: Any) -> Any:
    """Return the tokenizer that is one of `owners` or the fewest references from one, or None.

    At equal distance, the earlier owner has precedence.
    """
    candidates = list(owners)
    for _ in range(_MAX_SEARCH_DEPTH):
        if any(map(is_tokenizer, candidates)):
            break
        references = {id(value): value for candidate in candidates for value in _list_references(candidate)}
        candidates = list(references.values())
    return next(filter(is_tokenizer, candidates), None)


def find_token_decoder(*owners: Any) -> Callable[[int], str] | None:
    """Return the `decode` method of the tokenizer of `owners`, or None.

    Any other object with that method counts if it is the first owner, or any owner's attribute `tokenizer`.
    """
    named_tokenizers = [getattr_static(owner, "tokenizer", None) for owner in owners]
    candidates = [find_tokenizer(*owners), *named_tokenizers, *owners[:1]]
    return next((candidate.decode for candidate in candidates if hasattr(candidate, "decode")), None)


def _list_references(owner: Any) -> list[Any]:
    """Return the attributes of an object, the bound arguments of a callable, or a function's variables."""
    if isinstance(owner, partial):
        return [*owner.args, *owner.keywords.values(), *_list_references(owner.func)]
    if ismethod(owner):
        return [*_list_references(owner.__self__), *_list_references(owner.__func__)]
    if isfunction(owner):
        values = list(owner.__defaults__ or ())
        with suppress(ValueError):  # a variable of the enclosing function is not assigned
            variables = getclosurevars(owner)
            values += [*variables.nonlocals.values(), *variables.globals.values()]
        return values
    if ismodule(owner):  # whose attributes may be lazy imports
        return []
    return list(getattr(owner, "__dict__", {}).values())
