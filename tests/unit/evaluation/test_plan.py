"""The sample size, the image schedule and the announced overhead, against values computed by hand.

All costs are in forward passes. With `COSTS`, three sets of 1,000 inputs and a run of 10 evaluations:

    training on n inputs       3 n
    scoring n inputs           4.5 n + 0.03 * 1000 = 4.5 n + 30
    the charts                 0.5 * 1000 = 500
    a tenth of 4 previews      4 * 0.01 * 1000 / 10 = 4
    the rough calibration      48
    a tenth of finalization    (2 * 3000 + 500 + 0.5 * 1000) / 10 = 700

An evaluation with k inputs of each set therefore costs 782 + 13.5 k. The sample gets the allowance that the
fixed costs leave, so k = (allowance - 782) / 13.5, within [64, 500].
"""

from dataclasses import replace

import pytest
import torch

from lightning_noisegrad.evaluation.config import DetectionConfig, HeatmapConfig
from lightning_noisegrad.evaluation.cost_model import CostModel
from lightning_noisegrad.evaluation.plan import (
    BudgetState,
    EvaluationContext,
    Workload,
    count_detector_inputs,
    plan_evaluation,
)
from lightning_noisegrad.torch_internals import OperationCounter

COSTS = CostModel(cost_per_second=1000, call_cost=0, draw_cost=0, has_heatmaps=False)
INITIAL_STATE = BudgetState()
EVALUATION_COUNT = 10
TRAINED_INPUT_COUNT = 10_000  # between two evaluations, which costs 30,000
DOUBLING_SCHEDULE = "now, whenever the epoch count has doubled, and at the end"


def plan_epoch(
    config,
    state=INITIAL_STATE,
    epoch=0,
    input_count=TRAINED_INPUT_COUNT,
    costs=COSTS,
    uses_outlier_exposure=False,
):
    context = EvaluationContext(
        epoch,
        step=epoch + 1,
        is_training=True,
        trained_input_count=input_count,
        run_fraction=(epoch + 1) / EVALUATION_COUNT,
    )
    workload = Workload(costs, [1000] * 3, epoch + 1, uses_outlier_exposure)
    return plan_evaluation(config, None, state, context, workload)


@pytest.mark.parametrize(
    ("budget", "expected_count"),
    [
        (0.0, 64),
        (0.05, 68),  # 928 / 13.5 = 68.7
        (0.1, 179),  # 2428 / 13.5 = 179.9
        (0.2, 402),  # 5428 / 13.5 = 402.1
        (1.0, 500),  # 29428 / 13.5 = 2179.9
    ],
)
def test_sample_count_is_what_the_spare_budget_affords(budget, expected_count):
    assert plan_epoch(DetectionConfig(budget=budget)).sample_count == expected_count


@pytest.mark.parametrize(("cost_per_second", "expected_count"), [(100_000, 111), (1_000_000, 200)])
def test_sample_grows_without_a_budget_where_fixed_costs_dominate(cost_per_second, expected_count):
    """Inputs may cost half of the fixed 0.03 * `cost_per_second`: 1500 / 13.5 = 111.1, and at most 200."""
    plan = plan_epoch(DetectionConfig(budget=0), costs=replace(COSTS, cost_per_second=cost_per_second))
    assert plan.sample_count == expected_count


def test_later_evaluations_keep_the_first_sample_count():
    config = DetectionConfig(budget=0.2)
    first_plan = plan_epoch(config)
    later_plan = plan_epoch(config, first_plan.budget, epoch=1, input_count=100 * TRAINED_INPUT_COUNT)
    assert later_plan.sample_count == 402


@pytest.mark.parametrize(
    ("options", "sample_count", "schedule", "overhead"),
    [
        ({"budget": 0.0}, 64, DOUBLING_SCHEDULE, "5%"),  # 1436 / 30000
        ({"budget": 0.0, "every_n_validations": 1}, 64, "once an epoch", "6%"),  # (1432 + 500) / 30000
        ({"budget": 0.0, "max_samples": 800}, 800, DOUBLING_SCHEDULE, "38%"),  # 11372 / 30000
        ({"budget": 0.2}, 402, DOUBLING_SCHEDULE, "20%"),  # 5999 / 30000
    ],
)
def test_cost_summary_announces_the_planned_work(options, sample_count, schedule, overhead):
    assert plan_epoch(DetectionConfig(**options)).cost_summary == (
        f"Each validation scores {sample_count} usual and {2 * sample_count} unusual inputs. "
        f"Pictures come {schedule}. In all, monitoring adds about {overhead} to this run."
    )


def test_outlier_exposure_takes_its_cost_from_the_sample():
    """At most 3 * 136 further inputs cost 1 + 0.0003 * 1000 each: k = (2428 - 530.4) / 13.5 = 140.6.

    With 3 * 60 further inputs, the overhead is (572 + 1890 + 234) / 30000 = 9.0%.
    """
    assert plan_epoch(DetectionConfig(budget=0.1), uses_outlier_exposure=True).cost_summary == (
        "Each validation scores 140 usual and 280 unusual inputs, and fits the detector on 180 more. "
        f"Pictures come {DOUBLING_SCHEDULE}. In all, monitoring adds about 9% to this run."
    )


@pytest.mark.parametrize(
    ("set_sizes", "sample_count", "expected_counts"),
    [
        ([1000, 500, 30], 64, [200, 200, 30]),
        ([200, 500], 300, [200, 300]),
        ([1000] + [500] * 8, 64, [200] + [125] * 8),  # the heads use 1,000 OOD rows in all
    ],
)
def test_detector_input_counts(set_sizes, sample_count, expected_counts):
    assert count_detector_inputs(set_sizes, sample_count) == expected_counts


def plan_run(points, detection, heatmaps):
    """Return the plan at each (epoch, step) of `points`, by its step. The run ends at the last point."""
    state = INITIAL_STATE
    plans = {}
    for epoch, step in points:
        context = EvaluationContext(epoch, step, is_training=True, run_fraction=step / points[-1][1])
        workload = Workload(COSTS, [1000] * 3, len(plans) + 1)
        plans[step] = plan_evaluation(detection, heatmaps, state, context, workload)
        state = plans[step].budget
    return plans


@pytest.mark.parametrize(
    ("points", "expected_steps"),
    [
        ([(epoch, 10 * (epoch + 1)) for epoch in range(20)], [10, 20, 40, 80, 160]),
        ([(epoch, 10 * (epoch + 1)) for epoch in range(4)], [10, 20]),  # the final images follow step 40
        ([(0, step) for step in range(5, 100, 5)], [5, 10, 20, 40, 80]),
        ([(epoch, 100 + epoch) for epoch in range(10)], [100, 101, 103, 107]),
    ],
    ids=["epochs", "end", "steps", "shorter epochs"],
)
def test_previews_come_whenever_the_progress_has_doubled(points, expected_steps):
    plans = plan_run(points, DetectionConfig(), HeatmapConfig())
    assert [step for step, plan in plans.items() if plan.has_preview] == expected_steps
    assert not any(plan.has_charts or plan.has_heatmaps for plan in plans.values())


@pytest.mark.parametrize(
    ("detection", "heatmaps"),
    [
        (DetectionConfig(every_n_validations=1), HeatmapConfig()),
        (DetectionConfig(), HeatmapConfig(allows_previews=False)),
        (None, HeatmapConfig()),
    ],
)
def test_explicit_options_give_full_heatmaps_once_an_epoch(detection, heatmaps):
    plans = plan_run([(index // 2, index + 1) for index in range(8)], detection, heatmaps)
    assert [step for step, plan in plans.items() if plan.has_heatmaps] == [1, 3, 5, 7]


def test_asynchronous_device_costs_the_slower_of_launches_and_arithmetic():
    synchronous = CostModel(cost_per_second=0, call_cost=100, draw_cost=0, has_heatmaps=False)
    asynchronous = replace(synchronous, sync_cost=7, is_asynchronous=True)
    assert synchronous.estimate_features(30) == 130
    assert asynchronous.estimate_features(30) == 107
    assert asynchronous.estimate_features(500) == 507


def test_small_chunks_cost_their_launches_unless_training_frees_more_memory():
    """A chunk launches 12 * 100. A training batch of 270 inputs frees the memory for a chunk of 100."""
    costs = replace(COSTS, call_cost=100, is_asynchronous=True, chunk_size=10, uses_training_memory=True)
    assert costs.adjust_to_training_batch(8).fisher_cost == 120
    assert costs.adjust_to_training_batch(270).fisher_cost == pytest.approx(12)
    assert costs.adjust_to_training_batch(2700).fisher_cost == 4.5  # the arithmetic is slower


def test_operation_counter_counts_launches_and_flops():
    matrix = torch.ones(4, 5)
    with OperationCounter() as counter:
        (matrix @ matrix.T).relu()
    assert (counter.launch_count, counter.flop_count) == (2, 2 * 4 * 5 * 4)
