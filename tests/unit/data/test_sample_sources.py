"""A sample's source is that of the row that the dataset reads, or else its index."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, Subset, random_split

from lightning_noisegrad.data.sample_sources import list_sample_sources
from tests.helpers.image_files import ImageDirectoryDataset, write_random_images

TEXTS = [f"review {index}" for index in range(30)]
ORDER = np.random.default_rng(0).permutation(30).tolist()
FRAME = pd.DataFrame({"text": TEXTS, "label": 0})
SHUFFLED_FRAME = FRAME.iloc[ORDER]
ONE_SWAP = [0, 2, 1, *range(3, 30)]


class FunctionDataset(Dataset):
    def __init__(self, get_item, length, **attributes):
        self.get_item = get_item
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_item(self, index)


@pytest.mark.parametrize(
    ("data", "rows", "get_item"),
    [
        (TEXTS, range(30), lambda self, index: self.data[index]),
        (TEXTS, range(30), lambda self, index: self.data[(index + 7) % 30]),
        (TEXTS, range(20), lambda self, index: self.data[index + 10]),
        (TEXTS, ORDER, lambda self, index: self.data[self.rows[index]]),
        (TEXTS, ORDER[:12], lambda self, index: self.data[self.rows[index]]),
        (np.array(TEXTS), torch.tensor(ORDER), lambda self, index: self.data[self.rows[index]]),
        (FRAME, range(30), lambda self, index: self.data.text.values[index]),
        (FRAME, range(30), lambda self, index: self.data["text"].tolist()[index]),
        (FRAME["text"], np.array(ORDER), lambda self, index: self.data[self.rows[index]]),
        (SHUFFLED_FRAME, range(30), lambda self, index: self.data["text"][index]),
        (SHUFFLED_FRAME, range(30), lambda self, index: self.data.iloc[index].text),
        (SHUFFLED_FRAME, range(30), lambda self, index: self.data.iloc[index, 0]),
        (SHUFFLED_FRAME, ORDER[5:], lambda self, index: self.data.loc[self.rows[index], "text"]),
        (Subset(TEXTS, ORDER), ORDER[:9], lambda self, index: self.data[self.rows[index]]),
    ],
)
def test_source_is_the_text_that_the_dataset_returns(data, rows, get_item):
    dataset = FunctionDataset(get_item, len(rows), data=data, rows=rows)
    indices = range(len(dataset))
    assert list_sample_sources(dataset, indices) == [dataset[index] for index in indices]
    assert dataset.data is data


@pytest.mark.parametrize(
    "get_item",
    [lambda self, index: TEXTS[index], lambda self, index: self.texts[ORDER[index]]],
    ids=["unread", "unknown mapping"],
)
def test_unconfirmed_column_gives_indices(get_item):
    dataset = FunctionDataset(get_item, 30, texts=TEXTS[::-1])
    assert list_sample_sources(dataset, range(30)) == list(range(30))


def test_samples_at_which_the_possible_mappings_disagree_have_indices():
    dataset = FunctionDataset(
        lambda self, index: self.texts[self.rows[index]], 30, texts=TEXTS, rows=ONE_SWAP
    )
    assert list_sample_sources(dataset, range(30)) == [TEXTS[0], 1, 2, *TEXTS[3:]]


@pytest.mark.parametrize("table", [TEXTS, np.array(TEXTS), FRAME, FRAME.set_axis(ORDER), FRAME["text"]])
def test_plain_table_is_indexed_by_position(table):
    assert list_sample_sources(table, ORDER) == [TEXTS[index] for index in ORDER]


def test_split_of_an_image_directory_has_file_paths():
    write_random_images("photos/cat", 6, 0)
    split, _ = random_split(ImageDirectoryDataset("photos"), [4, 2], torch.Generator().manual_seed(0))
    assert list_sample_sources(split, range(4)) == [f"photos/cat/{index}.png" for index in split.indices]


def test_sample_sources_are_resolved_through_dataset_wrappers_and_tables():
    def build_frame_dataset(**columns):
        frame = pd.DataFrame(columns)
        return FunctionDataset(lambda self, index: self.frame.iloc[index], 3, frame=frame, root="photos")

    def build_list_dataset(rows):
        return FunctionDataset(lambda self, index: self.rows[index], 3, rows=rows, root="photos")

    write_random_images("photos", 3, 0)
    file_names = sorted(path.name for path in Path("photos").iterdir())
    frame_dataset = build_frame_dataset(label=list("abc"), file=file_names)
    text_dataset = build_list_dataset([{"id": "x", "text": f"text\n{i} " + "a" * 99} for i in range(3)])
    concatenated = Subset(frame_dataset, [2, 0]) + text_dataset + build_list_dataset([0, 0, 0])
    assert list_sample_sources(concatenated, [0, 3, 6]) == [
        f"photos/{file_names[2]}",
        "text 1 " + "a" * 73,
        6,
    ]

    assert list_sample_sources(build_frame_dataset(note=["a b", None, "c"]), [0, 1]) == ["a b", 1]
    path_dataset = build_list_dataset(list(map(Path, file_names)))
    assert list_sample_sources(path_dataset, [0]) == [f"photos/{file_names[0]}"]
