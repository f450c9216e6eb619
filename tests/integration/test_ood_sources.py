"""The forms that `unusual=` accepts: image directories, texts, tables, and the default corruptions."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from transformers import BertTokenizer, DataCollatorWithPadding

from lightning_noisegrad import NoiseGradMonitor, SetupError, audit, detection_auc, log_fisher_form
from tests.helpers.image_files import (
    ImageDirectoryDataset,
    normalize_image,
    read_rgb_image,
    write_random_images,
)
from tests.helpers.models import ClassifierModule, FunctionModel, build_small_cnn, build_small_mlp
from tests.helpers.synthetic_data import IMAGE_SHAPE, build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import build_trainer, get_logged_metric, run_fit


class KeywordTransformDataset(ImageDirectoryDataset):
    """Calls its transform as Albumentations requires."""

    def load_image(self, path):
        return self.transform(image=np.array(read_rgb_image(path)))["image"]


class TensorTransformDataset(ImageDirectoryDataset):
    """Passes a uint8 tensor to its transform."""

    def load_image(self, path):
        return self.transform(torch.from_numpy(np.array(read_rgb_image(path))).permute(2, 0, 1))


class BgrDataset(ImageDirectoryDataset):
    """Reverses the channels before its transform."""

    def load_image(self, path):
        return self.transform(np.array(read_rgb_image(path))[..., ::-1])


class ScalingDataset(ImageDirectoryDataset):
    """Doubles the output of its transform."""

    def load_image(self, path):
        return 2 * self.transform(read_rgb_image(path))


class TransformedSubset(Dataset):
    def __init__(self, subset, transform):
        self.subset = subset
        self.transform = transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        image, label = self.subset[index]
        return self.transform(image), label


@pytest.fixture
def night_images():
    """Write validation images to `photos` and OOD images to `night`, and return the latter as a tensor."""
    for seed, class_name in enumerate(("cat", "dog", "fox")):
        write_random_images(f"photos/{class_name}", 12, seed)
    write_random_images("night", 5, 3, "{}.PNG")
    write_random_images("night/deeper", 4, 4, mode="RGBA")
    write_random_images("night/grey", 4, 5, mode="L")
    images = torch.stack(
        [normalize_image(read_rgb_image(path)) for path in sorted(Path("night").rglob("*.*"))]
    )
    write_random_images("night/.thumbnails", 2, 1)
    for ignored_filename in (".DS_Store", "._0.png", "notes.txt"):
        Path("night", ignored_filename).write_text("not an image")
    return images


def compute_aucs(model, loader, ood_data, **options):
    """Return the AUC and confidence columns of an audit."""
    (row,) = audit(model, loader, ood_data, calibration=False, heatmaps=False, **options).rows
    return {key: value for key, value in row.items() if "/auc" in key or "confidence" in key}


@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda: ImageDirectoryDataset("photos"),
        lambda: Subset(ConcatDataset([ImageDirectoryDataset("photos")] * 2), range(30)),
        lambda: TransformedSubset(Subset(ImageDirectoryDataset("photos", None), range(30)), normalize_image),
        lambda: KeywordTransformDataset("photos", lambda image: {"image": normalize_image(image)}),
        lambda: TensorTransformDataset("photos", lambda x: x / 64 - 1),
    ],
    ids=["plain", "subset", "wrapper", "keyword transform", "tensor transform"],
)
def test_directory_is_preprocessed_like_validation_data(night_images, build_dataset):
    model = build_small_cnn()
    loader = DataLoader(build_dataset(), 16)
    paths = [path for path in Path("night").rglob("[0-9].*") if ".thumb" not in str(path)]
    expected = compute_aucs(model, loader, night_images)
    for ood_data in ("night", Path("night"), paths, list(map(str, paths)), {"unusual": "night"}):
        assert compute_aucs(model, loader, ood_data) == pytest.approx(expected)


@pytest.mark.usefixtures("night_images")
@pytest.mark.parametrize("dataset_class", [BgrDataset, ScalingDataset])
def test_preprocessing_outside_transform_raises(dataset_class):
    dataset = Subset(dataset_class("photos"), range(9, 30))
    with pytest.raises(SetupError, match="Pass `transform=`"):
        compute_aucs(build_small_cnn(), DataLoader(dataset, 16), "night")


@pytest.mark.usefixtures("night_images")
def test_pillow_images_and_path_arrays_are_preprocessed():
    model = build_small_cnn()
    loader = DataLoader(ImageDirectoryDataset("photos"), 16)
    untransformed = ImageDirectoryDataset("photos", None)
    expected = compute_aucs(model, loader, ImageDirectoryDataset("photos"))
    for ood_data in (
        untransformed,
        np.array(list(map(str, untransformed.files))),
        pd.Series(untransformed.files),
    ):
        assert compute_aucs(model, loader, ood_data) == pytest.approx(expected)


@pytest.mark.usefixtures("night_images")
def test_images_are_resized_if_transform_does_not_resize():
    write_random_images("large", 9, 3, size=20)
    paths = sorted(Path("large").iterdir())
    resized_images = torch.stack([normalize_image(read_rgb_image(path).resize((8, 8))) for path in paths])
    model = build_small_cnn()
    loader = DataLoader(ImageDirectoryDataset("photos"), 16)
    assert compute_aucs(model, loader, "large") == pytest.approx(compute_aucs(model, loader, resized_images))


def test_missing_transform_and_invalid_paths_raise(night_images):
    model = build_small_cnn()
    loader = DataLoader(list(ImageDirectoryDataset("photos")), 16)
    with pytest.raises(SetupError, match="Pass `transform=`"):
        compute_aucs(model, loader, "night")
    actual = compute_aucs(model, loader, "night", transform=normalize_image)
    assert actual == pytest.approx(compute_aucs(model, loader, night_images))

    Path("night/broken.jpg").write_text("not an image")
    Path("empty").mkdir()
    for directory, message in (
        ("night", r"broken\.jpg' cannot be read"),
        ("empty", "has no images"),
        ("nihgt", "no folder"),
    ):
        with pytest.raises(SetupError, match=message):
            compute_aucs(model, loader, directory, transform=normalize_image)


@pytest.mark.usefixtures("night_images")
@pytest.mark.parametrize(
    ("class_names", "expected_labels"), [(["sea"], {None}), (["dog", "fox"], {"dog", "fox"})]
)
def test_ood_labels_are_matched_by_class_name(rendered_grids, class_names, expected_labels):
    for class_name in class_names:
        write_random_images(f"other/{class_name}", 6, 3)
    has_unknown_class = class_names == ["sea"]
    ood_datasets = [ImageDirectoryDataset("other")]
    if has_unknown_class:
        ood_datasets.insert(0, ImageDirectoryDataset("photos"))
    loader = DataLoader(Subset(ImageDirectoryDataset("photos"), range(36)), 16)
    module = ClassifierModule(build_small_cnn)
    monitor = NoiseGradMonitor(ConcatDataset(ood_datasets))
    run_fit(monitor, module=module, train=loader, val=loader, logger=True)
    in_dist_section, ood_section = rendered_grids[0].sections
    assert {entry.caption.true_label for entry in in_dist_section.entries} == {"cat", "dog", "fox"}
    assert {entry.caption.true_label for entry in ood_section.entries} == expected_labels
    assert (monitor.monitor.history[-1]["sets"]["unusual"]["accuracy"] is None) == has_unknown_class


VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]


@pytest.mark.parametrize("is_padded", [False, True])
def test_text_results_are_independent_of_container(is_padded):
    def forward(model, input_ids, attention_mask, token_type_ids=None):
        return model.head((model.embedding(input_ids) * attention_mask[..., None]).sum(1).tanh())

    def make_texts(letters):
        return [" ".join(rng.choice(list(letters), 2 + index % 5)) for index in range(30)]

    tokenizer = BertTokenizer({token: index for index, token in enumerate(VOCABULARY)})
    rng = np.random.default_rng(0)
    in_dist_texts = make_texts("abcd")
    ood_texts = make_texts("defgh")
    options = {"padding": "max_length", "max_length": 9} if is_padded else {}
    samples = [
        {**tokenizer(text, **options), "labels": index % 2} for index, text in enumerate(in_dist_texts)
    ]
    if is_padded:
        loader = DataLoader(
            [{key: torch.tensor(value) for key, value in sample.items()} for sample in samples], 8
        )
    else:
        loader = DataLoader(samples, 8, collate_fn=DataCollatorWithPadding(tokenizer))
    model = FunctionModel(forward, embedding=nn.Embedding(13, 4), head=nn.Linear(4, 2))
    expected = compute_aucs(model, loader, [tokenizer(text, **options) for text in ood_texts])
    assert "fisher/auc_unusual" in expected

    text_dataset = datasets.Dataset.from_dict({"id": range(30), "text": ood_texts})
    for ood_data in (
        tokenizer(ood_texts, **options),
        tokenizer(ood_texts, padding=True, return_tensors="pt"),
        text_dataset.map(lambda row: tokenizer(row["text"], **options)),
    ):
        assert compute_aucs(model, loader, ood_data) == pytest.approx(expected, abs=1e-5)
    for ood_data in (ood_texts, text_dataset, text_dataset.to_pandas(), pd.Series(ood_texts)):
        assert compute_aucs(model, loader, ood_data, transform=tokenizer) == pytest.approx(expected, abs=1e-5)

    pairs = pd.DataFrame({"first": [text[:3] for text in ood_texts], "second": "a"})
    expected = compute_aucs(model, loader, tokenizer(list(pairs["first"]), list(pairs["second"]), **options))
    assert compute_aucs(model, loader, pairs, transform=tokenizer) == pytest.approx(expected, abs=1e-5)
    if is_padded:
        with pytest.raises(SetupError, match="transform=tokenizer"):
            compute_aucs(model, loader, ood_texts)
    else:  # The collate function has the tokenizer.
        assert compute_aucs(model, loader, pairs) == pytest.approx(expected, abs=1e-5)


def test_dataframe_columns_are_read_in_order():
    def select_features(row):
        return torch.tensor([row[column] for column in "fedcba"])

    frame = pd.DataFrame(make_ood_inputs().numpy(), columns=list("fedcba"), index=range(50, 90))
    model = build_small_mlp()
    expected = compute_aucs(model, build_loader(), make_ood_inputs())
    for ood_data in (
        frame,
        frame.assign(label=1),
        frame.assign(y=1),
        frame.rename(columns={"b": "x", "a": "y"}),
        pd.DataFrame(frame.to_numpy()),
    ):
        assert compute_aucs(model, build_loader(), ood_data) == pytest.approx(expected)
    with pytest.raises(SetupError, match=r"'b'\] do not fit.*6 of torch.float32"):
        compute_aucs(model, build_loader(), frame.rename(columns={"a": "y"}))
    wider_frame = frame.assign(city="Oslo")
    with pytest.raises(SetupError, match=r"'city'.*6 of torch.float32"):
        compute_aucs(model, build_loader(), wider_frame)
    assert compute_aucs(model, build_loader(), wider_frame, transform=select_features) == pytest.approx(
        expected
    )


def test_dataframe_fills_continuous_and_categorical_inputs(rendered_grids):
    class MixedTableModule(ClassifierModule):
        def forward(self, batch):
            return self.net[0](batch["continuous"]) + self.net[1](batch["categorical"]).sum(1)

        def compute_loss(self, batch):
            return F.cross_entropy(self(batch), batch["target"][:, 0])

    def compute_scores(continuous):
        batch = {"continuous": continuous, "categorical": codes}
        return log_fisher_form(module, batch, forward=lambda module, batch: module(batch))

    x, y = make_blobs(60)
    codes = torch.arange(120).view(60, 2) % 5
    samples = [
        {"target": label[None], "continuous": continuous, "categorical": categorical}
        for continuous, categorical, label in zip(x, codes, y, strict=True)
    ]
    frame = pd.DataFrame(x.numpy()).rename(columns=str)
    frame = frame.assign(colour=codes[:, 0].numpy(), shape=codes[:, 1].numpy())
    module = MixedTableModule(lambda: nn.ModuleList([nn.Linear(6, 3), nn.Embedding(5, 3)]))
    loader = DataLoader(samples, 16)
    trainer = run_fit(NoiseGradMonitor(frame), module=module, train=loader, val=loader, logger=True)

    shifted_frame = frame.assign(**{"0": frame["0"] + 9})
    expected_auc = detection_auc(compute_scores(x), compute_scores(x + 9 * torch.eye(6)[0]))
    (metrics,) = build_trainer(NoiseGradMonitor(shifted_frame)).validate(module, loader, verbose=False)
    assert get_logged_metric(trainer) == pytest.approx(0.5, abs=0.01)
    assert metrics["fisher/auc"] == pytest.approx(expected_auc, abs=1e-3)
    assert abs(metrics["fisher/auc"] - 0.5) > 0.1

    entry = rendered_grids[0].sections[0].entries[0]
    assert entry.style.feature_names[5:] == ["continuous 5", "categorical 0", "categorical 1"]
    assert (entry.attributions["NoiseGrad"] > 0).tolist() == [True] * 8
    with pytest.raises(SetupError, match="takes 2 inputs"):
        run_fit(NoiseGradMonitor(x.numpy()), module=module, train=loader, val=loader)


def test_verdict_reports_tpr_of_each_default_corruption():
    monitor = NoiseGradMonitor()
    train = build_loader(96, 2, IMAGE_SHAPE)
    run_fit(
        monitor, module=ClassifierModule(build_small_cnn), train=train, val=build_loader(shape=IMAGE_SHAPE)
    )
    set_record = monitor.monitor.history[-1]["sets"]["unusual"]
    lines = str(monitor.report).splitlines()
    corruption_names = [line.split()[0] for line in lines if " catches " in line]
    assert corruption_names == ["blur", "darkness", "compression", "occlusion"]
    mean_tpr = sum(tprs["novelty"] for tprs in set_record["parts"].values()) / 4
    assert mean_tpr == pytest.approx(set_record["caught"]["novelty"], abs=0.01)
    assert len(lines) <= 15
