"""What a detector stores about the preprocessing of its training run, and the pipeline built from that."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.utils.data import default_collate, default_convert

from lightning_noisegrad.adapter.batch_transfer import (
    build_preprocessing_transfer,
    copy_without_trainer,
    has_transfer_hooks,
)
from lightning_noisegrad.adapter.batch_unpacking import Unpack
from lightning_noisegrad.adapter.call_inference import infer_unpack
from lightning_noisegrad.adapter.pipeline_inference import ValidationSetup
from lightning_noisegrad.adapter.token_limit import find_supported_length, get_configured_token_limit
from lightning_noisegrad.data.batch_template import BatchTemplate
from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.item_decoder import ItemDecoder
from lightning_noisegrad.data.item_kinds import get_item_kind
from lightning_noisegrad.data.known_answers import BLACK_STATISTIC, WHITE_STATISTIC, KnownAnswer
from lightning_noisegrad.data.pipeline import InputPipeline
from lightning_noisegrad.data.pipeline_probes import PipelineProbes
from lightning_noisegrad.data.synthetic_values import Description, build_value, describe_value
from lightning_noisegrad.data.table_decoder import TableFormat
from lightning_noisegrad.data.tensor_tree import clone_tensors, get_named_tensors
from lightning_noisegrad.data.text_decoder import TextFormat
from lightning_noisegrad.errors import ExhaustedLoaderError, SetupError, describe_error, log_fallback, require
from lightning_noisegrad.model.replica import Forward

BatchReader = Callable[[Any], tuple[Inputs, Tensor | None]]

_PREPARED_INPUTS_REFUSAL = (
    "`validation_step` prepared the model's input itself, which `scan` cannot repeat. Call `flag` on "
    "prepared inputs, or give the monitor a `forward=` that maps `(module, inputs)` to the validated logits."
)


@dataclass(frozen=True)
class StoredPreprocessing:
    """Plain values, with no user data. `asdict` of it is part of the detector's format.

    Attributes:
        batch: The description of a validation batch before the transfer hooks. None for graphs.
        sample, row: Those of the other probes. See `PipelineProbes`.
        inputs: That of the model's inputs.
        input_paths: The path of each input tensor in a batch after the hooks. None if `unpack` computes it.
        image, text, table: The fields of an `ImageFormat`, a `TextFormat` and a `TableFormat`.
        has_hooks, has_datamodule_hooks: Whether the module or the datamodule, and the datamodule, had any.
        refusal: Why `scan` cannot repeat the preprocessing, or "".
        answers: The known answers, by the name of the probe.
        probe_errors: Why each other probe that applies has no answer.
    """

    batch: Description | None = None
    sample: Description | None = None
    row: Description | None = None
    inputs: Description | None = None
    input_paths: list[str] | None = None
    image: dict[str, Any] | None = None
    text: dict[str, Any] = field(default_factory=dict)
    table: dict[str, Any] = field(default_factory=dict)
    has_hooks: bool = False
    has_datamodule_hooks: bool = False
    refusal: str = ""
    answers: dict[str, KnownAnswer] = field(default_factory=dict)
    probe_errors: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_inputs(cls, inputs: Inputs, model: nn.Module) -> Self:
        """Return the preprocessing of a run whose batches were the model's `inputs`, without answers."""
        description = describe_value(inputs.tensor_tree)
        length = inputs.main_tensor.shape[1] if inputs.is_text else 0
        text_format = TextFormat(get_configured_token_limit(model), length or None, length)
        paths = list(get_named_tensors(inputs.tensor_tree))
        return cls(description, inputs=description, input_paths=paths, text=asdict(text_format))

    @property
    def probes(self) -> PipelineProbes:
        """The probes that `answers` belong to."""
        image_format = ImageFormat(**self.image) if self.image else None
        return PipelineProbes(self.batch or {}, self.sample, self.row, image_format)

    def describe_for_export(self) -> dict[str, Any]:
        """Return what a program outside Python needs in order to prepare inputs, as JSON values."""
        image_answer = self.answers.get("image")
        image = dict(self.image or {})
        if image_answer:
            image["black"] = image_answer[BLACK_STATISTIC]["low"]
            image["white"] = image_answer[WHITE_STATISTIC]["low"]
        return {
            "image": image or None,
            "text": self.text if self.text.get("longest_length") else None,
            "column_names": self.table.get("column_names"),
            "has_transfer_hooks": self.has_hooks,
        }


@dataclass(frozen=True)
class PreprocessingObjects:
    """The user's code that a saved detector cannot hold.

    Attributes:
        datamodule: Its transfer hooks apply.
        unpack: The user's `unpack=`.
        pipeline: That of the run itself, with its transforms and its `collate_fn`, in the run's process.
    """

    datamodule: Any = None
    unpack: Unpack | None = None
    pipeline: InputPipeline | None = None


def record_preprocessing(setup: ValidationSetup) -> tuple[StoredPreprocessing, PreprocessingObjects]:
    """Observe the pipeline of `setup`, and record its answers to the probes.

    If it cannot be observed, the result has a `refusal` with the cause.
    """
    stored = StoredPreprocessing(
        has_hooks=has_transfer_hooks(setup.model) or has_transfer_hooks(setup.datamodule),
        has_datamodule_hooks=has_transfer_hooks(setup.datamodule),
    )
    if setup.adapter.input_module_name is not None:
        return replace(stored, refusal=_PREPARED_INPUTS_REFUSAL), PreprocessingObjects()
    example = setup.in_dist_sample.first_group
    try:
        pipeline = _select_validation_transforms(setup.pipeline)
        if not example.is_packed:
            stored = _record_answers(_describe_pipeline(stored, pipeline, setup), pipeline, example)
    except Exception as error:
        if isinstance(error, ExhaustedLoaderError) and not stored.has_hooks and _has_plain_batching(setup):
            log_fallback("The detector takes its preprocessing from the model's inputs", error)
            stored = StoredPreprocessing.from_inputs(example[:2], setup.model)
            pipeline = build_pipeline(stored, PreprocessingObjects(), setup.model, setup.adapter.forward)
            return _record_answers(stored, pipeline, example), PreprocessingObjects()
        refusal = (
            "The run could not observe its preprocessing, so `scan` cannot repeat it. The cause: "
            f"{describe_error(error)}\nCall `flag` on prepared inputs, or remove the cause and fit again."
        )
        return replace(stored, refusal=refusal), PreprocessingObjects()
    datamodule = copy_without_trainer(setup.datamodule) if stored.has_hooks else None
    return stored, PreprocessingObjects(datamodule, pipeline=pipeline)


def build_pipeline(
    stored: StoredPreprocessing, objects: PreprocessingObjects, model: nn.Module, forward: Forward | None
) -> InputPipeline:
    """Return the pipeline of a detector's `model`, with the run's own transforms if `objects` has them."""
    require(not stored.refusal, stored.refusal)
    require(
        has_transfer_hooks(objects.datamodule) or not stored.has_datamodule_hooks,
        "In training, the datamodule's transfer hooks preprocessed the inputs. Pass it as `datamodule=` to "
        "`from_run` or `load`.",
    )
    if objects.pipeline:
        pipeline = objects.pipeline
    else:
        decoder = ItemDecoder(
            BatchTemplate(build_value(stored.batch)) if stored.batch else None,
            image_format=stored.probes.image_format,
            text_format=TextFormat(**stored.text),
            table_format=TableFormat(**stored.table),
        )
        pipeline = InputPipeline(
            decoder, clone_tensors, _build_reader(stored, objects.unpack, model, forward)
        )
    decoder = replace(pipeline.decoder, image_format=stored.probes.image_format)
    if stored.inputs:
        example = Inputs.from_value(build_value(stored.inputs))
        decoder = replace(decoder, limit_length=partial(find_supported_length, model, forward, example))
    # A detector of an earlier format has no answers, and takes inputs that the hooks have prepared.
    runs_hooks = stored.has_hooks or bool(stored.answers)
    transfer = build_preprocessing_transfer(model, objects.datamodule) if runs_hooks else clone_tensors
    return replace(pipeline, decoder=decoder, transfer=transfer)


def _has_plain_batching(setup: ValidationSetup) -> bool:
    """Return whether the model's inputs are the dataset's own tensors, with no `collate_fn` or `unpack=`."""
    collate = getattr(setup.loader, "collate_fn", default_collate)
    return collate in (default_collate, default_convert) and not (
        setup.adapter.has_user_unpack or setup.in_dist_sample.first_group.is_packed
    )


def _record_answers(
    stored: StoredPreprocessing, pipeline: InputPipeline, example: Inputs
) -> StoredPreprocessing:
    answers, probe_errors = stored.probes.record_answers(pipeline, example.is_text)
    return replace(stored, answers=answers, probe_errors=probe_errors)


def _select_validation_transforms(pipeline: InputPipeline) -> InputPipeline:
    """Omit a `transform=` that is only for the OOD sets: of arrays, or of images if the dataset has one."""
    omitted_kinds = {"array", "image"} if pipeline.decoder.dataset_image_decoder else {"array"}
    transforms = {
        kind: value for kind, value in pipeline.decoder.transforms.items() if kind not in omitted_kinds
    }
    return pipeline.replace_transforms(transforms)


def _describe_pipeline(
    stored: StoredPreprocessing, pipeline: InputPipeline, setup: ValidationSetup
) -> StoredPreprocessing:
    decoder = pipeline.decoder
    assert decoder.template is not None
    template = decoder.template
    batch = pipeline.transfer(clone_tensors(template.batch))
    inputs, _ = pipeline.read_batch(batch)
    rows = [
        item for item in setup.first_ood_items if isinstance(item, Mapping) and get_item_kind(item) == "row"
    ]
    has_array_samples = template.collate and get_item_kind(template.raw_sample) == "array"
    image_format = None if inputs.is_text else decoder.find_image_format()
    return replace(
        stored,
        batch=describe_value(template.batch),
        sample=describe_value(template.raw_sample) if has_array_samples else None,
        row=describe_value(rows[0]) if rows and "row" in decoder.transforms else None,
        inputs=describe_value(inputs.tensor_tree),
        input_paths=_find_input_paths(batch, inputs),
        image=asdict(image_format) if image_format else None,
        text=asdict(decoder.text_format),
        table=asdict(decoder.table_format),
    )


def _find_input_paths(batch: Any, inputs: Inputs) -> list[str] | None:
    """Return the path in `batch` of each tensor of `inputs`, or None unless all are tensors of `batch`."""
    tensors = get_named_tensors(batch)
    paths = []
    for tensor in inputs.tensors:
        matches = [path for path, candidate in tensors.items() if _is_same_tensor(candidate, tensor)]
        if not matches:
            return None
        paths.append(matches[0])
    return paths


def _is_same_tensor(first: Tensor, second: Tensor) -> bool:
    layouts = [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in (first, second)]
    return layouts[0] == layouts[1]


def _build_reader(
    stored: StoredPreprocessing, unpack: Unpack | None, model: nn.Module, forward: Forward | None
) -> BatchReader:
    """Return a function from a batch after the hooks to the model's inputs, and no labels."""
    if stored.inputs and stored.input_paths and unpack is None:
        example, paths = Inputs.from_value(build_value(stored.inputs)), stored.input_paths

        def read_paths(batch: Any) -> tuple[Inputs, None]:
            tensors = get_named_tensors(batch)
            return Inputs.from_value(example.replace_tensors([tensors[path] for path in paths]).value), None

        return read_paths
    if stored.inputs and unpack is None:
        raise SetupError(
            "In training, `unpack=` computed the model's inputs. Pass it to `from_run` or `load`."
        )

    def read_batch(batch: Any) -> tuple[Inputs, None]:
        nonlocal unpack
        unpack = unpack or infer_unpack(model, forward, batch)
        return Inputs.from_value(unpack(batch)[0]), None

    return read_batch
