"""Sending synthetic probes through an `InputPipeline`, to record its answers or to check them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lightning_noisegrad.data.collation import Collate
from lightning_noisegrad.data.image_format import ImageFormat
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.item_source import ItemChunk
from lightning_noisegrad.data.known_answers import (
    PROBE_TEXT,
    KnownAnswer,
    Summary,
    build_probe_images,
    describe_difference,
    record_known_answer,
    summarize_images,
    summarize_inputs,
)
from lightning_noisegrad.data.pipeline import DecodedChunk, InputPipeline
from lightning_noisegrad.data.rng import use_global_seed
from lightning_noisegrad.data.synthetic_values import Description, build_value
from lightning_noisegrad.errors import SetupError, UnreadableError, describe_error, log_fallback

_PROBE_SAMPLE_COUNT = 2
_CHECK_SEED = 0  # a random transform then gets the same result from every scan
# What each probe tests, and the remedy if it differs.
_SUBJECTS_AND_REMEDIES = {
    "hooks": (
        "The transfer hooks",
        "Load the detector with the same module, and with `datamodule=` if the hooks are a datamodule's.",
    ),
    "collate": ("The batching", "Scan a DataLoader that has the validation loader's `collate_fn`."),
    "image": ("The image transform", "Pass the validation data's resize and normalization as `transform=`."),
    "text": ("The tokenizer", "Pass the validation data's tokenizer as `transform=`."),
    "row": ("The row transform", "Pass the same `transform=` as in training."),
}


@dataclass(frozen=True)
class PipelineProbes:
    """The probes of one run: "hooks", "collate", "image", "text" and "row".

    Attributes:
        batch: The description of a validation batch before the transfer hooks.
        sample: That of a sample that a custom `collate_fn` takes, if it holds arrays.
        row: That of a table's row that `transform=` takes.
        image_format: Gives the probe images their size and channels.
        source_collate: The `collate_fn` of a scanned loader, which replaces that of the pipeline.
    """

    batch: Description
    sample: Description | None
    row: Description | None
    image_format: ImageFormat | None
    source_collate: Collate | None = None

    def record_answers(
        self, pipeline: InputPipeline, takes_text: bool
    ) -> tuple[dict[str, KnownAnswer], dict[str, str]]:
        """Return, by name, the answers of `pipeline` to the probes that apply, and the errors it raised."""
        is_applicable = {
            "hooks": True,
            "collate": self.sample is not None,
            "image": self.image_format is not None,
            "text": takes_text and pipeline.decoder.can_decode_text,
            "row": self.row is not None,
        }
        answers = {}
        errors = {}
        for name in filter(is_applicable.get, is_applicable):
            try:
                answers[name] = record_known_answer(self.build_summarizer(name, pipeline))
            except Exception as error:
                errors[name] = describe_error(error)
        return answers, errors

    def check_answer(self, name: str, answers: Mapping[str, KnownAnswer], pipeline: InputPipeline) -> None:
        """Raise a `SetupError` that says what differs, unless `pipeline` gives the answer `name`, if any."""
        if name not in answers:
            return
        subject, remedy = _SUBJECTS_AND_REMEDIES[name]
        if name == "image" and "collate" in answers:
            remedy += " If the validation loader's `collate_fn` changes them, scan a DataLoader that has it."
        try:
            with use_global_seed(_CHECK_SEED, torch.device("cpu")):
                difference = describe_difference(answers[name], self.build_summarizer(name, pipeline))
        except Exception as error:
            if isinstance(error, SetupError) and not isinstance(error, UnreadableError):
                raise
            if self.source_collate:  # It may drop synthetic samples, or require files.
                log_fallback(f"The scanned loader is not checked with the probe {name!r}", error)
                return
            difference = f"that raises {type(error).__name__}: {error}"
        if difference:
            raise SetupError(
                f"{subject} must preprocess inputs as in training, but for a synthetic input {difference}. "
                f"{remedy}"
            )

    def build_summarizer(self, name: str, pipeline: InputPipeline) -> Callable[[], Summary]:
        """Return a function that sends the probe `name` through `pipeline`."""
        if name == "hooks":
            return lambda: summarize_inputs(pipeline.transfer_batch(build_value(self.batch))[0])
        if name == "image":
            return partial(
                _summarize_image_probes, pipeline, self.image_format or ImageFormat(), self.source_collate
            )
        if name == "collate":
            pipeline = pipeline.replace_transforms({})
        descriptions: dict[str, Any] = {"collate": self.sample, "row": self.row}
        item = PROBE_TEXT if name == "text" else build_value(descriptions[name])
        chunk = ItemChunk([None] * _PROBE_SAMPLE_COUNT, [item] * _PROBE_SAMPLE_COUNT)
        return lambda: summarize_inputs(
            _build_inputs(pipeline, pipeline.decode_chunk(chunk, self.source_collate))
        )


def describe_missing_answer(name: str, error: str) -> str:
    """Return the warning for the probe `name`, for which `record_answers` returned `error`."""
    subject, remedy = _SUBJECTS_AND_REMEDIES[name]
    return (
        f"{subject} cannot be checked, because in training a synthetic input raised an error ({error}). "
        f"Scores are wrong if the preprocessing differs. {remedy}"
    )


def _summarize_image_probes(
    pipeline: InputPipeline, image_format: ImageFormat, collate: Collate | None
) -> Summary:
    samples = [pipeline.decoder.decode_pixels(pixels) for pixels in build_probe_images(image_format)]
    chunk = DecodedChunk([None] * len(samples), [], None, collate=collate)
    batches = [
        _build_inputs(pipeline, replace(chunk, positions=[position], samples=[sample]))
        for position, sample in enumerate(samples)
    ]
    return summarize_images(Inputs.cat(batches))


def _build_inputs(pipeline: InputPipeline, chunk: DecodedChunk) -> Inputs:
    for error in chunk.errors.values():
        raise error
    return next(pipeline.build_inputs(chunk)).inputs
