"""A table's row has one score, through validation, `unusual=`, `scan` and the served module."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_noisegrad import SetupError, UnusualInputDetector
from tests.helpers.detectors import fit_detector
from tests.helpers.models import FunctionModel
from tests.helpers.score_routes import build_score_check, get_scan_scores, list_live_and_loaded

FEATURES = ["width", "age", "mass"]
CONTAINERS = {
    "frame": lambda frame: frame,
    "dicts": lambda frame: frame.to_dict("records"),
    "hugging_face": lambda frame: datasets.Dataset.from_pandas(frame, preserve_index=False),
}


class FrameDataset(Dataset):
    def __init__(self, frame, convert_row):
        self.frame = frame
        self.convert_row = convert_row

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return self.convert_row(row), int(row["label"])


def make_frame(row_count, seed):
    values = np.random.default_rng(seed).normal(size=(row_count, 3)) * [1, 2, 3]
    return pd.DataFrame(values, columns=FEATURES).assign(label=np.arange(row_count) % 2)


def select_features(row):
    return torch.tensor([row[name] for name in FEATURES], dtype=torch.float32)


def scale_features(row):
    return select_features(row) / 4


def collate_named_scalars(rows):
    return torch.stack([select_features(row) for row in rows]), torch.tensor([row["label"] for row in rows])


def to_tensor(frame):
    return torch.tensor(frame[FEATURES].to_numpy(), dtype=torch.float32)


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).eval()


def build_frame_loader(frame, convert_row=select_features):
    return DataLoader(FrameDataset(frame.sort_index(axis=1), convert_row), 64)


def fit_with_names(origin):
    """Return a detector that has seen the names of the features only in `origin`."""
    frame = make_frame(40, 0)
    role, container = origin.split(":")
    if role == "unusual":
        unusual = CONTAINERS[container](make_frame(12, 1))
        return UnusualInputDetector.fit(build_model(), [(to_tensor(frame), torch.zeros(40))], unusual)
    if container == "frame":
        return UnusualInputDetector.fit(build_model(), build_frame_loader(frame))
    loader = DataLoader(CONTAINERS[container](frame.sort_index(axis=1)), 64, collate_fn=collate_named_scalars)
    return UnusualInputDetector.fit(build_model(), loader)


ORIGINS = [f"{role}:{container}" for role in ("validation", "unusual") for container in CONTAINERS]


@pytest.mark.parametrize("origin", ORIGINS)
def test_columns_are_matched_by_name(origin):
    frame = make_frame(6, 2)
    for detector in list_live_and_loaded(fit_with_names(origin)):
        expected = detector(to_tensor(frame)).tolist()
        for convert in CONTAINERS.values():
            assert get_scan_scores(detector.scan(convert(frame[FEATURES[::-1]]))) == expected
            assert get_scan_scores(detector.scan(convert(frame.assign(city="Oslo", y=2.5)))) == expected
            with pytest.raises(SetupError, match=r"lacks.*\['age'\]"):
                detector.scan(convert(frame.drop(columns="age")))


@pytest.mark.parametrize("origin", ["validation:frame", "validation:dicts"])
def test_invalid_cell_costs_its_own_row(origin):
    frame = make_frame(6, 2)
    for detector in list_live_and_loaded(fit_with_names(origin)):
        expected = [None, *detector(to_tensor(frame)).tolist()[1:]]
        first_row, *other_rows = frame.to_dict("records")
        for cell in (None, np.nan, pd.NA, "unknown"):
            rows = [first_row | {"age": cell}, *other_rows]
            for source in (rows, pd.DataFrame(rows)):
                scan = detector.scan(source)
                assert get_scan_scores(scan) == expected
                assert "'age'" in scan.rows[0]["error"]
        del first_row["age"]
        for row in (first_row, None):
            assert get_scan_scores(detector.scan([row, *other_rows])) == expected


def test_text_in_a_cell_is_an_error_for_a_model_that_imputes():
    model = FunctionModel(lambda model, x: model.net(x.nan_to_num()), net=build_model())
    detector = UnusualInputDetector.fit(model, build_frame_loader(make_frame(40, 0)))
    frame = make_frame(2, 2)
    expected = [detector(to_tensor(frame.assign(age=0.0)))[0].item(), None]
    assert get_scan_scores(detector.scan(frame.assign(age=[None, "unknown"]))) == expected


def test_label_column_never_fills_in_for_a_feature():
    frame = make_frame(6, 2)[FEATURES]
    detector = fit_detector(build_model(), to_tensor(make_frame(40, 0)))
    for label_name in ("label", "Target", "y"):
        with pytest.raises(SetupError, match="do not fit"):
            detector.scan(frame.rename(columns={"mass": label_name}))
    expected = detector(to_tensor(frame)).tolist()
    assert get_scan_scores(detector.scan(frame.set_axis(["x", "y", "z"], axis=1))) == expected


def test_y_is_a_feature_by_its_stored_name():
    def select_y(row):
        return select_features({**row, "mass": row["y"]})

    loader = build_frame_loader(make_frame(40, 0).rename(columns={"mass": "y"}), select_y)
    frame = make_frame(6, 2)
    for detector in list_live_and_loaded(UnusualInputDetector.fit(build_model(), loader)):
        scan = detector.scan(frame.rename(columns={"mass": "y"}))
        assert get_scan_scores(scan) == detector(to_tensor(frame)).tolist()


def test_rare_indicator_columns_are_told_apart():
    frame = make_frame(200, 0).assign(age=0.0, width=0.0)
    frame.loc[1, "age"] = 1.0
    frame.loc[2, "width"] = 1.0
    detector = UnusualInputDetector.fit(build_model(), build_frame_loader(frame))
    assert detector.fitted.stored_preprocessing.table["column_names"] == FEATURES


def test_float_and_integer_fields_are_filled_by_name():
    def forward(model, continuous, categorical):
        return model.net(continuous + model.embedding(categorical).sum(1))

    def convert_row(row):
        return {"continuous": select_features(row), "categorical": torch.tensor([int(row["city"])])}

    model = FunctionModel(forward, net=build_model(), embedding=nn.Embedding(4, 3))
    loader = build_frame_loader(make_frame(40, 0).assign(city=np.arange(40) % 4), convert_row)
    frame = make_frame(4, 2).assign(city=[3, None, 1.5, 0])
    inputs = {"continuous": to_tensor(frame), "categorical": torch.tensor([[3], [0], [0], [0]])}
    for detector in list_live_and_loaded(UnusualInputDetector.fit(model, loader, unpack=tuple)):
        first, _, _, last = detector(inputs).tolist()
        assert get_scan_scores(detector.scan(frame.iloc[:, ::-1])) == [first, None, None, last]


def test_scaled_table_needs_its_transform():
    loader = build_frame_loader(make_frame(40, 0), scale_features)
    frame = make_frame(6, 2)
    for convert in CONTAINERS.values():
        with pytest.raises(SetupError, match="transform="):
            UnusualInputDetector.fit(build_model(), loader, convert(frame))
    detector = UnusualInputDetector.fit(build_model(), loader, make_frame(12, 1), transform=scale_features)
    live, loaded = list_live_and_loaded(detector)
    expected = live(to_tensor(frame) / 4).tolist()
    assert get_scan_scores(live.scan(frame)) == expected
    assert get_scan_scores(loaded.scan(frame, scale_features)) == expected
    frame.loc[0, "age"] = None
    for convert in CONTAINERS.values():
        assert get_scan_scores(loaded.scan(convert(frame), scale_features)) == [None, *expected[1:]]
    with pytest.raises(SetupError, match="transform="):
        loaded.scan(frame)
    with pytest.raises(SetupError, match="row transform"):
        loaded.scan(frame, select_features)


@st.composite
def draw_tables(draw):
    """Return a frame, and the same rows in any container, with the columns in any order."""
    frame = make_frame(draw(st.integers(5, 12)), draw(st.integers(1, 2**16)))
    frame[FEATURES] *= draw(st.sampled_from([0.5, 1, 3]))
    names = draw(st.permutations([*FEATURES, *draw(st.sets(st.sampled_from(["label", "city"])).map(sorted))]))
    convert = CONTAINERS[draw(st.sampled_from(list(CONTAINERS)))]
    return frame, convert(frame.assign(city="Oslo")[names])


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(draw_tables())
def test_row_reaches_the_model_as_in_validation(table):
    def forward(model, x):
        received_rows.update(map(tuple, x.tolist()))
        return model.net(x)

    frame, source = table
    received_rows = set()
    expected_rows = set(map(tuple, next(iter(build_frame_loader(frame)))[0].tolist()))
    model = FunctionModel(forward, net=build_model())
    detector = UnusualInputDetector.fit(model, build_frame_loader(make_frame(20, 0)), source)
    assert expected_rows <= received_rows
    received_rows.clear()
    detector.scan(source)
    assert expected_rows <= received_rows


@pytest.fixture(scope="module")
def exported_detector(tmp_path_factory):
    detector = fit_with_names("validation:frame")
    path = tmp_path_factory.mktemp("export") / "detector.onnx"
    return detector, build_score_check(detector, path, to_tensor(make_frame(2, 0)))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(table=draw_tables())
def test_fresh_row_has_one_score(exported_detector, table):
    detector, assert_same_scores = exported_detector
    frame, source = table
    assert_same_scores(detector.scan(source), to_tensor(frame))
