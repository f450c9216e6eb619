"""Finding a tokenizer among the user's objects."""

from functools import partial
from types import SimpleNamespace

from lightning_noisegrad.data.tokenizers import find_token_decoder, find_tokenizer


class Tokenizer:
    model_max_length = 8

    def __call__(self, texts):
        return texts

    def decode(self, token_id):
        return f"word{token_id}"


def test_tokenizer_is_found_through_closures_partials_and_attributes():
    tokenizer = Tokenizer()
    module = SimpleNamespace(trainer=SimpleNamespace(datamodule=SimpleNamespace(encode=tokenizer)))
    for owner in (tokenizer, lambda texts: tokenizer(texts[:2]), partial(map, tokenizer), module):
        assert find_tokenizer(None, owner) is tokenizer
    assert find_tokenizer(None, Tokenizer, SimpleNamespace(size=3)) is None


def test_decoder_is_found_on_any_attribute_named_tokenizer_but_not_on_a_model():
    autoencoder = SimpleNamespace(decode=abs)
    assert find_token_decoder(None, autoencoder) is None
    assert (
        find_token_decoder(None, autoencoder, SimpleNamespace(tokenizer=SimpleNamespace(decode=chr))) is chr
    )
