"""The dataset indices of rows whose collate function pads, reorders, drops or duplicates samples."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_noisegrad.data.index_tracking import are_indices_confirmed, iter_indexed_batches
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample

SAMPLE_COUNT = 26
PADDING_ID = 99
# Each sequence repeats its index + 1, so that a row's smallest value identifies it.
SEQUENCES = [torch.full([1 + index * 7 % 5], index + 1) for index in range(SAMPLE_COUNT)]
EDITS = {
    "none": list,
    "sort": lambda samples: sorted(samples, key=len),
    "reverse": lambda samples: samples[::-1],
    "rotate": lambda samples: samples[1:] + samples[:1],
    "reverse one batch": lambda samples: samples[::-1] if samples[0][0] == 9 else samples,
    "drop": lambda samples: [sample for sample in samples if sample[0] != 6],
    "duplicate": lambda samples: samples[:1] + samples,
}


def build_loader(edit_name, padding_side="right"):
    def collate(samples):
        return pad_sequence(EDITS[edit_name](samples), True, PADDING_ID, padding_side)

    return DataLoader(SEQUENCES, 8, collate_fn=collate)


def read_sample(batch):
    return Sample.from_batches([Inputs.from_value(batch)])


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("edit_name", EDITS)
def test_each_sample_has_one_row_with_its_own_index(edit_name, padding_side):
    indices = []
    loader = build_loader(edit_name, padding_side)
    for batch_indices, sample in iter_indexed_batches(loader, range(SAMPLE_COUNT), read_sample):
        assert batch_indices == (sample.first_group.main_tensor.amin(1) - 1).tolist()
        indices += batch_indices
    assert sorted(indices) == [index for index in range(SAMPLE_COUNT) if (edit_name, index) != ("drop", 5)]


def test_rows_that_match_no_sample_have_no_index():
    loader = DataLoader(
        torch.arange(4.0)[:, None], 4, collate_fn=lambda rows: torch.stack(rows).cumsum(0) * 2
    )
    ((indices, _),) = iter_indexed_batches(loader, [3, 1, 2, 0], read_sample)
    assert indices == [3, None, None, None]


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("edit_name", EDITS)
def test_positions_are_confirmed_only_if_the_order_is_unchanged(edit_name, padding_side):
    loader = build_loader(edit_name, padding_side)
    rows = [Inputs.from_value(row) for batch in loader for row in batch.split(1)]
    positions = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).tolist()
    rows_by_index = {position: rows[position] for position in positions}
    assert are_indices_confirmed(loader, Inputs.from_value, rows_by_index) == (edit_name == "none")
