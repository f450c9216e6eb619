"""Explaining the same OOD inputs under the weights before a decline of the Fisher AUC, and after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_noisegrad.detection.records import Record, list_score_names
from lightning_noisegrad.engine.stage_executor import StageExecutor
from lightning_noisegrad.evaluation.heatmap_data import DeclineExamples
from lightning_noisegrad.evaluation.heatmap_entries import compute_heatmap_entries
from lightning_noisegrad.evaluation.heatmap_selection import select_set_inputs
from lightning_noisegrad.evaluation.heatmap_stage import HeatmapStage, select_noise_levels
from lightning_noisegrad.evaluation.stage import EvaluationResult, StageInputs
from lightning_noisegrad.model.runner import WeightSource
from lightning_noisegrad.selection.early_stopping import StopRule


@dataclass(frozen=True)
class DeclineExplainer:
    """Compares the last weights with those of an earlier checkpoint.

    Attributes:
        last_source: The last weights, which the best ones must not have replaced yet.
        get_path, read_weights: Those of the run's `CheckpointStore`.
    """

    executor: StageExecutor
    last_source: WeightSource
    get_path: Callable[[Record], str]
    read_weights: Callable[[str], Mapping[str, Any]]

    def compute_examples(
        self, history: Sequence[Record], rule: StopRule, inputs: StageInputs, result: EvaluationResult
    ) -> DeclineExamples | None:
        """Return examples of the most severe decline that has a checkpoint with a clearly higher AUC.

        `result` is that of the last weights. Without such a decline, or without heatmaps, return None.
        """
        stage = self.executor.noise_stages.get("heatmaps")
        if not (inputs.needs_images and isinstance(stage, HeatmapStage) and result.detection):
            return None
        if "fisher" not in list_score_names(history[-1]):
            return None
        fisher_rule = replace(rule, score="fisher")
        saved_records = [record for record in history[:-1] if self.get_path(record)]
        for degradation in fisher_rule.find_degradations(history):
            before_record = fisher_rule.select_checkpoint_before(degradation, saved_records)
            if before_record is None:
                continue
            data, set_name = inputs.data, degradation.set_name
            selection = select_set_inputs(data, result.detection, set_name, inputs.plan.sample_count)
            config = stage.build_calibrated_config(select_noise_levels(inputs, result))
            before_weights = self.read_weights(self.get_path(before_record))
            entries = []
            for source in (replace(self.last_source, state_dict=before_weights), self.last_source):
                with self.executor.open_runner(source, data) as runner:
                    entries.append(
                        compute_heatmap_entries(runner, config, data, selection, needs_anomaly_maps=False)
                    )
            return DeclineExamples(set_name, before_record, history[-1], list(zip(*entries, strict=True)))
        return None
