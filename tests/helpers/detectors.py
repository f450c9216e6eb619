"""Fit detectors on unlabelled inputs, and measure what they flag."""

import torch

from lightning_noisegrad import UnusualInputDetector
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.reference_math import split_samples


def fit_detector(model, inputs, **options):
    """Return a detector fitted on one unlabelled batch: a tensor, or a tuple or dict of tensors."""
    return UnusualInputDetector.fit(model, [(inputs, None)], unpack=tuple, **options)


def compute_raw_scores(model, inputs, score, **options):
    """Return the raw values of the score named `score`, from a detector fitted on the same `inputs`."""
    return fit_detector(model, inputs, score=score, **options).raw_scores(inputs)


def compute_scores_unbatched(detector, inputs):
    """Return the raw scores of `inputs`, from one call for each sample."""
    return torch.cat([detector.raw_scores(sample) for sample in split_samples(inputs)])


def compute_flag_rate(detector, inputs):
    """Return the fraction of `inputs` that are flagged at the default false positive rate of 5%."""
    return float(detector.flag(inputs).double().mean())


def assert_detector_was_saved(monitor):
    """Assert that `monitor.detector_path` loads, with the reference scores of `monitor.detector`."""
    loaded = UnusualInputDetector.load(monitor.detector_path, monitor.detector.model)
    assert len(loaded.reference) > 0
    assert torch.equal(loaded.reference.cpu(), monitor.detector.reference.cpu())


def build_text_case():
    """Return a seeded DistilBERT in eval mode, 200 texts to fit a detector on, and 7 new texts."""
    model, _ = MODEL_ZOO["hugging_face_distilbert"]()
    return model.eval(), _make_padded_texts(200), _make_padded_texts(7)


def _make_padded_texts(count, length=9):
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1))
    return {"input_ids": torch.randint(1, 11, (count, length)) * mask, "attention_mask": mask.long()}
