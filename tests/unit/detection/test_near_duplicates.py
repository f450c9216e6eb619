"""Grouping near-duplicates, against the clips that the rows were generated from."""

import pytest
import torch
from torch import nn

from lightning_noisegrad import NoiseGradWarning, UnusualInputDetector
from lightning_noisegrad.data.columns import concatenate_tables, select_rows
from lightning_noisegrad.detection.near_duplicates import assign_duplicate_groups


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_clips(frame_counts, noise_std=0.1):
    """Return a table with `frame_counts[i]` rows from clip `i`. The column "clip" holds that index."""
    clips = torch.arange(len(frame_counts)).repeat_interleave(torch.tensor(frame_counts))
    frames = torch.randn(len(frame_counts), 64)[clips] + noise_std * torch.randn(len(clips), 64)
    return {"_mean:early": frames, "_content": torch.randint(2**62, clips.shape), "clip": clips}


def assert_same_partition(actual_ids, expected_ids):
    assert torch.equal(actual_ids[:, None] == actual_ids, expected_ids[:, None] == expected_ids)


@pytest.mark.parametrize(
    "frame_counts", [[30] * 3, [20] * 15, [40] * 2, [100, 20, 5, 2], [60, 10, 3] + [1] * 80, [1] * 200]
)
def test_groups_are_clips_in_any_row_order(frame_counts):
    tables = [make_clips(frame_counts), make_clips(frame_counts)]
    group_ids = assign_duplicate_groups(tables)
    assert_same_partition(torch.cat(group_ids), torch.cat([tables[0]["clip"], 1000 + tables[1]["clip"]]))

    order = torch.randperm(sum(frame_counts))
    shuffled_ids = assign_duplicate_groups([select_rows(table, order) for table in tables])
    assert torch.equal(torch.stack(shuffled_ids), torch.stack(group_ids)[:, order])


@pytest.mark.parametrize("class_sizes", [[100] * 3, [10] * 30])
def test_classes_that_collapse_in_late_layers_are_not_groups(class_sizes):
    table = make_clips(class_sizes, noise_std=1)
    class_means = torch.randn(len(class_sizes), 16)
    table |= {f"_mean:late{index}": class_means[table["clip"]] for index in range(9)}
    assert torch.equal(assign_duplicate_groups([table])[0], table["_content"])


def test_ood_row_joins_group_of_in_dist_row_that_it_duplicates():
    table = make_clips([2] * 50)
    in_dist_table = select_rows(table, slice(0, None, 2))
    independent_table = make_clips([1] * 20)
    ood_table = concatenate_tables([select_rows(table, slice(1, None, 2)), independent_table])
    in_dist_ids, ood_ids = assign_duplicate_groups([in_dist_table, ood_table])
    assert torch.equal(ood_ids, torch.cat([in_dist_ids, independent_table["_content"]]))


def test_fit_warns_only_below_19_groups():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
    UnusualInputDetector.fit(model, [make_clips([5] * 19)["_mean:early"]])
    with pytest.warns(NoiseGradWarning, match="90 reference inputs form only 18 groups"):
        UnusualInputDetector.fit(model, [make_clips([5] * 18)["_mean:early"]])
    with pytest.warns(NoiseGradWarning, match="200 reference inputs form only 2 groups"):
        UnusualInputDetector.fit(model, [make_clips([100] * 2)["_mean:early"]])


def test_ood_class_that_is_as_sparse_as_the_in_dist_classes_is_no_group():
    def make_classes(centers):
        table = make_clips([100] * len(centers))
        return table | {"_mean:early": centers[table["clip"]] + 0.25 * torch.randn(len(table["clip"]), 64)}

    tables = [make_classes(torch.randn(2, 64)), make_classes(torch.randn(2, 64))]
    assert torch.equal(assign_duplicate_groups(tables)[1], tables[1]["_content"])


@pytest.mark.parametrize(("energy_std", "are_clips"), [(0.05, True), (1.0, False)])
def test_energy_of_gray_images_tells_clips_from_collapsed_classes(energy_std, are_clips):
    table = make_clips([100] * 2, noise_std=0.02)
    table["_size:input"] = table["clip"][:, None] + energy_std * torch.randn(200, 2)
    table["_mean:input"] = torch.ones(200, 1)
    (group_ids,) = assign_duplicate_groups([table])
    if are_clips:
        assert_same_partition(group_ids, table["clip"])
    else:
        assert group_ids.unique(return_counts=True)[1].max() <= 0.08 * 200  # no large group
