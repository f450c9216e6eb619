"""Reports show ordinary hyper-parameters, and no credentials. All credentials here are made up."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from lightning_noisegrad.reporting.hyperparameters import filter_hyperparameters

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 128),
        ("maxNewTokens", 64),
        ("tokens_per_batch", 4096),
        ("tokenizer", "bert-base-uncased"),
        ("pad_token", "[PAD]"),
        ("pad_token_id", 0),
        ("token_dropout", 0.1),
        ("num_keypoints", 5),
        ("key_dim", 64),
        ("num_key_value_heads", 8),
        ("image_key", "image"),
        ("author", "Ada"),
        ("bypass", "linear"),
        ("use_auth", False),
        ("backbone", "vit_base_patch16_224.augreg2_in21k"),
        ("checkpoint", "meta-llama/Llama-3.1-8B-Instruct"),
        ("version", "hf_bert_base"),
        ("seed", None),
    ],
)
def test_ordinary_value_is_shown(name, value):
    assert filter_hyperparameters({name: value}) == {name: value}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(8), 8),
        (np.float32(0.1), 0.1),
        (np.bool_(True), True),
        (np.array(3), 3),
        (np.array([1, 2]), "[1, 2]"),
        ([np.int32(1), np.float64(0.5)], "[1, 0.5]"),
        ((0.9, 0.999), "(0.9, 0.999)"),
        (["query", "key", "value"], "['query', 'key', 'value']"),
        ({"value", "query"}, "['query', 'value']"),
        (PROJECTIONS, str(PROJECTIONS)),
    ],
)
def test_numpy_values_and_lists_become_json_values(value, expected):
    assert json.dumps(filter_hyperparameters({"option": value})) == json.dumps({"option": expected})


@pytest.mark.parametrize(
    "name",
    [
        "db_pass",
        "wandb_api",
        "hub_login",
        "token",
        "hf_token",
        "HF_TOKEN",
        "accessToken",
        "apikey",
        "APIKey",
        "api_keys",
        "dbpassword",
        "pwd",
        "secret",
        "client_secret",
        "credentials",
        "auth",
        "authorization",
        "aws_access_key_id",
        "tokens",
        "passphrase",
    ],
)
def test_credential_name_hides_text_also_in_lists_and_mappings(name):
    for value in ("abc", ["abc"], {"value": "abc"}):
        assert filter_hyperparameters({name: value}) == {}


@pytest.mark.parametrize("name", ["password", "db_pass", "api_key", "token"])
def test_credential_name_hides_an_integer(name):
    assert filter_hyperparameters({name: 123456}) == {}


@pytest.mark.parametrize(
    "value",
    [
        "hf_" + "x" * 34,
        "sk-" + "x" * 20,
        "ghp_" + "x" * 36,
        "AKIA" + "X" * 16,
        "0123456789" * 4,
        "aB3" * 9,
        "12345678-1234-1234-1234-123456789abc",
        "db://user:pw@host",
        "https://host/a?sig=abc",
        "host=db password=abc",
    ],
)
def test_value_in_the_form_of_a_credential_is_hidden_under_any_name(value):
    assert filter_hyperparameters({"note": value, "notes": ["first", value]}) == {}


def test_objects_and_long_values_are_left_out():
    values = {
        "root": Path(),
        "note": "long " * 9,
        "raw": b"abc",
        "weights": np.zeros(500),
        "layers": [object()],
    }
    assert filter_hyperparameters(values) == {}


def test_nested_configurations_are_flattened():
    config = OmegaConf.create({"api": {"timeout": 3, "key": "abc"}, "layers": ["a", "b"]})
    expected = {"config.api.timeout": 3, "config.layers": "['a', 'b']", "rate": 0.1}
    assert filter_hyperparameters(Namespace(config=config, rate=0.1)) == expected
