"""The pipeline for one source of a scan, after checking it against the detector's known answers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import Subset

from lightning_noisegrad.adapter.pipeline_inference import list_item_kinds
from lightning_noisegrad.data.collation import Collate
from lightning_noisegrad.data.dataset_transforms import Transform
from lightning_noisegrad.data.image_decoder import ImageDecoder
from lightning_noisegrad.data.item_kinds import assign_transform, get_item_kind
from lightning_noisegrad.data.item_source import ItemSource
from lightning_noisegrad.data.known_answers import BLACK_STATISTIC, WHITE_STATISTIC
from lightning_noisegrad.data.ood_checks import has_normalization_mismatch
from lightning_noisegrad.data.pipeline import DecodedChunk, InputPipeline
from lightning_noisegrad.data.pipeline_probes import describe_missing_answer
from lightning_noisegrad.data.sample_template import SampleTemplateFiller
from lightning_noisegrad.errors import SetupError
from lightning_noisegrad.serving.fitted_score import FittedScore
from lightning_noisegrad.serving.preprocessing import StoredPreprocessing, build_pipeline


def iter_checked_chunks(
    fitted: FittedScore, sources: list[ItemSource], transform: Transform | None
) -> Iterator[tuple[InputPipeline, DecodedChunk]]:
    """Yield each chunk of `sources` with its pipeline. Raise a `SetupError` if that has changed."""
    stored = fitted.stored_preprocessing
    pipeline = build_pipeline(stored, fitted.preprocessing_objects, fitted.model, fitted.forward)
    has_run_pipeline = fitted.preprocessing_objects.pipeline is not None
    stored.probes.check_answer("hooks", stored.answers, pipeline)
    if not has_run_pipeline:
        _warn_if_unchecked(fitted, stored, "hooks")
    first_items = [source.read_first_item() for source in sources]
    if transform:
        pipeline = pipeline.replace_transforms(assign_transform(transform, list_item_kinds(first_items)))
    for source, first_item in zip(sources, first_items, strict=True):
        if first_item is not None:
            probe_name = _check_source(fitted, stored, pipeline, source, first_item)
            if probe_name and (transform or source.collate or not has_run_pipeline):
                _warn_if_unchecked(fitted, stored, probe_name)
        for chunk in pipeline.decode_source(source):
            yield pipeline, chunk


def _warn_if_unchecked(fitted: FittedScore, stored: StoredPreprocessing, probe_name: str) -> None:
    if probe_name in stored.probe_errors:
        fitted.warn_once(describe_missing_answer(probe_name, stored.probe_errors[probe_name]))


def _check_source(
    fitted: FittedScore, stored: StoredPreprocessing, pipeline: InputPipeline, source: ItemSource, item: Any
) -> str | None:
    """Check the preprocessing of `source`, whose first readable item is `item`. Return the probe's name."""
    decoder = pipeline.decoder
    probe_name = decoder.select_route(item)
    probes = stored.probes
    if source.collate:
        probes = replace(probes, source_collate=partial(_collate_with_item_structure, source.collate, item))
    if source.collate and not decoder.transforms:  # The loader does all of the preprocessing.
        probe_name = get_item_kind(item)
        if probe_name not in ("image", "array") or not stored.answers or decoder.template is None:
            return None
        if probe_name == "image":
            template = replace(decoder.template, collate=source.collate, raw_sample=item)
            decoder = replace(decoder, template=template)
    if probe_name == "array":
        has_own_transform = "image" in stored.answers and "array" not in decoder.transforms
        dataset_decoder = _find_dataset_decoder(source, decoder.example_sample) if has_own_transform else None
        if dataset_decoder:
            probe_name = "image"
            decoder = replace(decoder, transforms={}, dataset_image_decoder=dataset_decoder)
        elif pipeline.is_batch(item):
            return None
        else:
            probe_name = "collate"
    probes.check_answer(probe_name, stored.answers, replace(pipeline, decoder=decoder))
    is_range_checked = probe_name == "image" and "image" not in stored.answers and not source.collate
    if is_range_checked and "array" not in decoder.transforms:
        _check_value_range(fitted, stored, pipeline)
    return probe_name


def _collate_with_item_structure(collate: Collate, item: Any, samples: list[Any]) -> Any:
    """Call `collate` on `samples` after giving them the structure of `item`, which it is known to take."""
    return collate(list(map(SampleTemplateFiller(item), samples)))


def _find_dataset_decoder(source: ItemSource, example_sample: Any) -> ImageDecoder | None:
    """Return a decoder with the transform that has made the samples of `source`, from a readable one."""
    if source.indices is None:
        return None
    index = next(i for i in source.indices if replace(source, indices=[i]).read_first_item() is not None)
    return ImageDecoder.from_dataset(Subset(source.dataset, [index]), example_sample)


def _check_value_range(fitted: FittedScore, stored: StoredPreprocessing, pipeline: InputPipeline) -> None:
    """Compare the transform's range with the reference's, for a run that saw only preprocessed tensors."""
    expected_inputs = fitted.metadata["inputs"]
    if not expected_inputs or len(expected_inputs["size"] or ()) != 3:
        return
    probes = replace(stored.probes, image_format=pipeline.decoder.find_image_format())
    summary = probes.build_summarizer("image", pipeline)()
    actual_range = float(summary[BLACK_STATISTIC].values.min()), float(summary[WHITE_STATISTIC].values.max())
    low, high = expected_inputs["range"]
    # For a wide reference range, the inferred format may be 16-bit, which raises the value of white above 1.
    clipped_range = actual_range[0], min(actual_range[1], 1.0)
    if not has_normalization_mismatch(clipped_range, (low, high)):
        return
    message = (
        f"The detector was fitted on values in [{low:.3g}, {high:.3g}], and `transform` gives values in "
        f"[{actual_range[0]:.3g}, {actual_range[1]:.3g}]. Normalize as in training."
    )
    if stored.answers:
        raise SetupError(message)
    fitted.warn_once(message)  # as for all checks of a detector of an earlier format
