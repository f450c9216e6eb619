"""A text has one score, through validation, `unusual=`, `scan` and the served module."""

from functools import partial
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate
from transformers import BertTokenizer, DataCollatorWithPadding

from lightning_noisegrad import SetupError, UnusualInputDetector
from tests.helpers.score_routes import build_score_check, get_scan_scores, list_live_and_loaded

WORDS = list("abcdefgh")
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKEN_LIMIT = 16
CONTAINERS = {
    "list": list,
    "series": pd.Series,
    "frame": lambda texts: pd.DataFrame({"review": texts, "label": 0}),
    "dicts": lambda texts: [{"review": text} for text in texts],
    "hugging_face": lambda texts: datasets.Dataset.from_dict({"text": texts}),
}
received_texts = set()  # a global, since the detector runs a copy of the model


class TextModel(nn.Module):
    """Adds the unmasked tokens of each input to `received_texts`."""

    def __init__(self, position_count=64):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(13, 4, padding_idx=0)
        self.positions = nn.Embedding(position_count, 4)
        self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, input_ids, attention_mask):
        if not torch.compiler.is_compiling():
            received_texts.update(list_tokens(input_ids, attention_mask))
        hidden = (self.embedding(input_ids) + self.positions(torch.arange(input_ids.shape[1]))).tanh()
        mask = attention_mask[..., None]
        return self.head((hidden * mask).sum(1) / mask.sum(1))


class FixedLengthModel(TextModel):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids.view(len(input_ids), TOKEN_LIMIT), attention_mask)


class LengthModel(TextModel):
    def forward(self, input_ids, lengths):
        return super().forward(input_ids, torch.arange(input_ids.shape[1]) < lengths[:, None])


def list_tokens(input_ids, attention_mask):
    return [tuple(ids[mask.bool()].tolist()) for ids, mask in zip(input_ids, attention_mask, strict=True)]


def build_tokenizer(words=WORDS, **options):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *words])}
    return BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"], **options)


def make_texts(word_counts, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, count)) for count in word_counts]


SHORT_TEXTS = make_texts([3, 4, 5, 6, 7] * 8)
FRESH_TEXTS = make_texts([2, 5, 11, 30, 8], seed=1)


def encode_texts(tokenizer, *texts, max_length=TOKEN_LIMIT):
    return dict(tokenizer(*texts, truncation=True, max_length=max_length, padding=True, return_tensors="pt"))


def collate_strings(tokenizer, options, samples):
    texts, labels = zip(*samples, strict=True)
    encoding = tokenizer(list(texts), return_tensors="pt", **{"padding": True, **options})
    return {**encoding, "labels": torch.tensor(labels)}


def build_loader(style, tokenizer, texts=SHORT_TEXTS, **options):
    """Return a loader that pads to a "fixed" or a "dynamic" length, or whose `collate_fn` takes "strings"."""
    if style == "strings":
        samples = [(text, 0) for text in texts]
        return DataLoader(samples, 8, collate_fn=partial(collate_strings, tokenizer, options))
    if style == "dynamic":
        samples = [{**tokenizer(text, **options), "labels": 0} for text in texts]
        return DataLoader(samples, 8, collate_fn=DataCollatorWithPadding(tokenizer))
    encoding = tokenizer(texts, padding="max_length", return_tensors="pt", **options)
    rows = zip(encoding["input_ids"], encoding["attention_mask"], strict=True)
    return DataLoader([{"input_ids": ids, "attention_mask": mask, "labels": 0} for ids, mask in rows], 8)


def assert_model_receives(expected_inputs, function, *arguments, **options):
    received_texts.clear()
    result = function(*arguments, **options)
    assert set(list_tokens(**expected_inputs)) <= received_texts
    return result


@pytest.mark.parametrize(
    ("limit", "style"),
    [
        *[
            (limit, style)
            for limit in ("tokenizer", "config", "positions")
            for style in ("dynamic", "strings")
        ],
        *[("truncation", style) for style in ("fixed", "dynamic", "strings")],
        ("positions", "fixed"),
        ("input_length", "fixed"),
        ("none", "dynamic"),
    ],
)
def test_text_is_cut_at_the_limit_and_no_shorter(limit, style):
    tokenizer = build_tokenizer(**({"model_max_length": TOKEN_LIMIT} if limit == "tokenizer" else {}))
    model = FixedLengthModel() if limit == "input_length" else TextModel()
    if limit in ("positions", "config"):
        model = TextModel(TOKEN_LIMIT)
    if limit == "config":
        model.config = SimpleNamespace(max_position_embeddings=TOKEN_LIMIT)
    texts = SHORT_TEXTS
    options = {"max_length": 12 if limit == "positions" else TOKEN_LIMIT} if style == "fixed" else {}
    if limit == "truncation":
        texts = make_texts(range(3, 43))
        options = {"truncation": True, "max_length": TOKEN_LIMIT}
    loader = build_loader(style, tokenizer, texts, **options)
    max_length = 64 if limit == "none" else TOKEN_LIMIT
    unusual = make_texts([2, 5, 11, 30, 8], seed=2)
    expected = encode_texts(tokenizer, unusual, max_length=max_length)
    fit = partial(UnusualInputDetector.fit, model.eval(), loader, transform=tokenizer)
    live, loaded = list_live_and_loaded(assert_model_receives(expected, fit, unusual))
    expected = encode_texts(tokenizer, FRESH_TEXTS, max_length=max_length)
    assert_model_receives(expected, live.scan, FRESH_TEXTS)
    assert_model_receives(expected, loaded.scan, FRESH_TEXTS, tokenizer)
    with pytest.raises(SetupError, match="The tokenizer must"):
        loaded.scan(FRESH_TEXTS, build_tokenizer(["the", *WORDS[:-1]], cls_token="[MASK]"))


@pytest.mark.parametrize("style", ["dynamic", "strings"])
def test_tokenizer_with_another_vocabulary_raises(style):
    detector = UnusualInputDetector.fit(TextModel().eval(), build_loader(style, build_tokenizer()))
    for each in list_live_and_loaded(detector):
        with pytest.raises(SetupError, match="The tokenizer must"):
            each.scan(FRESH_TEXTS, build_tokenizer(WORDS[::-1]))


def test_collate_that_sorts_by_length_keeps_each_score_with_its_text():
    def collate_sorted(samples):
        rows = sorted((torch.tensor(sample["input_ids"]) for sample in samples), key=len, reverse=True)
        lengths = torch.tensor([len(row) for row in rows])
        input_ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": input_ids, "lengths": lengths, "labels": torch.zeros_like(lengths)}

    tokenizer = build_tokenizer(model_max_length=TOKEN_LIMIT)
    loader = DataLoader([dict(tokenizer(text)) for text in SHORT_TEXTS], 8, collate_fn=collate_sorted)
    unusual = make_texts(range(3, 12), seed=2)
    detector = UnusualInputDetector.fit(LengthModel().eval(), loader, unusual, transform=tokenizer)
    live, loaded = list_live_and_loaded(detector)
    encoding = encode_texts(tokenizer, FRESH_TEXTS)
    expected = live({"input_ids": encoding["input_ids"], "lengths": encoding["attention_mask"].sum(1)})
    assert get_scan_scores(live.scan(FRESH_TEXTS)) == expected.tolist()
    samples = [dict(tokenizer(text, truncation=True)) for text in FRESH_TEXTS]
    assert get_scan_scores(loaded.scan(DataLoader(samples, collate_fn=collate_sorted))) == expected.tolist()
    with pytest.raises(SetupError):
        loaded.scan(FRESH_TEXTS, tokenizer)


@pytest.mark.parametrize("style", ["dynamic", "strings"])
def test_missing_text_costs_its_own_row(style):
    tokenizer = build_tokenizer(model_max_length=TOKEN_LIMIT)
    detector = UnusualInputDetector.fit(TextModel().eval(), build_loader(style, tokenizer, truncation=True))
    expected = [None, *detector(encode_texts(tokenizer, FRESH_TEXTS)).tolist()]
    for each, transform in zip(list_live_and_loaded(detector), (None, tokenizer), strict=True):
        for name, convert in CONTAINERS.items():
            for missing in [None] if name == "hugging_face" else [None, np.nan, pd.NA]:
                assert get_scan_scores(each.scan(convert([missing, *FRESH_TEXTS]), transform)) == expected


@pytest.mark.parametrize("origin", ["validation", "unusual"])
def test_columns_of_a_pair_are_matched_by_name(origin):
    def make_pairs(seed):
        return pd.DataFrame({"premise": make_texts([5] * 20, seed), "hypothesis": make_texts([3] * 20, seed)})

    def encode_row(row):
        return {**tokenizer(row["premise"], row["hypothesis"]), "labels": 0}

    tokenizer = build_tokenizer()
    dataset = datasets.Dataset.from_pandas(make_pairs(0).iloc[:, ::-1]).map(encode_row)
    dataset.set_format(columns=["input_ids", "attention_mask", "labels"])
    samples = dataset if origin == "validation" else list(dataset)
    loader = DataLoader(samples, 8, collate_fn=DataCollatorWithPadding(tokenizer))
    unusual = make_pairs(1) if origin == "unusual" else None
    pairs = make_pairs(2)[:4]
    inputs = encode_texts(tokenizer, list(pairs["premise"]), list(pairs["hypothesis"]))
    pairs.loc[0, "hypothesis"] = None
    for detector in list_live_and_loaded(UnusualInputDetector.fit(TextModel().eval(), loader, unusual)):
        expected = [None, *detector(inputs).tolist()[1:]]
        for source in (pairs, pairs.iloc[:, ::-1].assign(genre="news"), pairs.to_dict("records")):
            assert get_scan_scores(detector.scan(source, tokenizer)) == expected
        with pytest.raises(SetupError, match=r"lacks.*\['hypothesis'\]"):
            detector.scan(pairs[["premise"]], tokenizer)


def test_duplicating_collate_applies_to_unusual_texts():
    tokenizer = build_tokenizer()
    dataset = build_loader("fixed", tokenizer, max_length=TOKEN_LIMIT).dataset
    loader = DataLoader(dataset, 8, collate_fn=lambda samples: default_collate(samples * 2))
    texts = make_texts(range(3, 12), seed=2)
    fit = partial(UnusualInputDetector.fit, TextModel().eval(), loader, transform=tokenizer)
    detector = assert_model_receives(encode_texts(tokenizer, texts), fit, texts)
    texts = make_texts([4, 6], seed=3)
    assert [row["source"] for row in detector.scan(texts).rows] == [texts[0]] * 2 + [texts[1]] * 2


TEXT_LISTS = st.builds(
    make_texts, st.lists(st.integers(8, 30), min_size=5, max_size=9), st.integers(1, 2**16)
)
CONTAINER_NAMES = st.sampled_from(list(CONTAINERS))


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(TEXT_LISTS, CONTAINER_NAMES, st.sampled_from(["fixed", "dynamic", "strings"]))
def test_text_reaches_the_model_as_in_validation(texts, container, style):
    tokenizer = build_tokenizer(model_max_length=TOKEN_LIMIT)
    batch = next(iter(build_loader(style, tokenizer, texts, truncation=True)))
    expected = {name: batch[name] for name in ("input_ids", "attention_mask")}
    source = CONTAINERS[container](texts)
    loader = build_loader(style, tokenizer, truncation=True)
    fit = partial(UnusualInputDetector.fit, TextModel().eval(), loader, transform=tokenizer)
    detector = assert_model_receives(expected, fit, source)
    assert_model_receives(expected, detector.scan, source)


@pytest.fixture(scope="module")
def exported_detector(tmp_path_factory):
    tokenizer = build_tokenizer(model_max_length=TOKEN_LIMIT)
    detector = UnusualInputDetector.fit(TextModel().eval(), build_loader("dynamic", tokenizer))
    path = tmp_path_factory.mktemp("export") / "detector.onnx"
    return detector, tokenizer, build_score_check(detector, path, encode_texts(tokenizer, SHORT_TEXTS[:2]))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(texts=TEXT_LISTS, container=CONTAINER_NAMES)
def test_fresh_text_has_one_score(exported_detector, texts, container):
    detector, tokenizer, assert_same_scores = exported_detector
    assert_same_scores(detector.scan(CONTAINERS[container](texts)), encode_texts(tokenizer, texts))
