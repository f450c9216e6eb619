"""Translating names between compiled and uncompiled versions of a model.

`torch.compile(module)` returns a wrapper, which adds `_orig_mod` to the name of everything in `module`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from lightning_noisegrad.torch_internals import (
    COMPILED_MODULE_ATTRIBUTE,
    get_state_dict_metadata,
    set_state_dict_metadata,
)


def strip_compile_wrappers(name: str) -> str:
    """Return the name that a module or a state dict entry has in the uncompiled model."""
    return ".".join(part for part in name.split(".") if part != COMPILED_MODULE_ATTRIBUTE)


def build_name_translator(target_names: Iterable[str]) -> Callable[[str], str]:
    """Return a function that maps a name to the one of `target_names` that differs only in `_orig_mod`.

    Of several matches it returns the last, which among module names is the module and not its wrapper.
    It returns a name that has no match unchanged.
    """
    names_by_stripped_name = {strip_compile_wrappers(name): name for name in target_names}

    def translate_name(name: str) -> str:
        return names_by_stripped_name.get(strip_compile_wrappers(name), name)

    return translate_name


def list_module_names(model: nn.Module) -> list[str]:
    """Return every name of every submodule of `model`, including the aliases of shared ones."""
    return [name for name, _ in model.named_modules(remove_duplicate=False)]


def translate_state_dict(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Return `state` with the keys that `model` uses, whichever parts of either were compiled."""
    module_names = list_module_names(model)
    if not any(COMPILED_MODULE_ATTRIBUTE in name for name in (*state, *module_names)):
        return state
    translate_key = build_name_translator(model.state_dict())
    translated = OrderedDict((translate_key(key), value) for key, value in state.items())
    metadata = get_state_dict_metadata(state)
    metadata_by_name = {strip_compile_wrappers(name): entry for name, entry in metadata.items()}
    translated_metadata = {
        name: metadata_by_name.get(strip_compile_wrappers(name), {}) for name in module_names
    }
    set_state_dict_metadata(translated, translated_metadata)
    return translated
