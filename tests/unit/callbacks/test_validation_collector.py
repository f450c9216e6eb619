"""When the held inputs of one validation can be used in the next."""

from lightning_noisegrad.adapter.call_spec import CallSpec
from lightning_noisegrad.adapter.model_adapter import ModelAdapter
from lightning_noisegrad.adapter.tensor_slot import TensorSlot
from lightning_noisegrad.callbacks.validation_collector import _are_adapters_compatible


def build_adapter(batch_key):
    spec = CallSpec(((TensorSlot("0"),), {}), source_keys={"0": batch_key})
    return ModelAdapter(spec.unpack, spec.forward, input_module_name=None)


def test_adapters_are_compatible_only_if_they_read_same_batch_keys():
    assert _are_adapters_compatible(build_adapter("image"), build_adapter("image"))
    assert not _are_adapters_compatible(build_adapter("image"), build_adapter("augmented_image"))
