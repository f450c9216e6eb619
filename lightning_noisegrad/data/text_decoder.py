"""Tokenizing texts to the lengths that the model had in training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_noisegrad.data.labels import LABEL_NAMES

_NEIGHBOR_LENGTH_COUNT = 5  # the next shorter lengths, with which the longest is compared
_MIN_TRUNCATED_COUNT = 5
_MIN_TRUNCATION_EXCESS = 4  # the longest length is a limit if it is this many times as frequent as those
_MAX_PLAUSIBLE_LIMIT = 10**9  # a tokenizer without a limit reports 1e30


@dataclass(frozen=True)
class TextFormat:
    """The token counts of the validation texts.

    Attributes:
        token_limit: Where the tokenizer or the model cuts a text, or None if no limit is known.
        padded_length: The length to which shorter texts are padded, or None if it varies.
        longest_length: The greatest length that the model is known to take.
        column_names: The column of a table that has the text, or the two of a pair in order, if known.
    """

    token_limit: int | None = None
    padded_length: int | None = None
    longest_length: int = 0
    column_names: Sequence[str] = ()


class TextDecoder:
    """Maps a text, or a pair of texts, to a tokenizer's output.

    Args:
        tokenizer: A Hugging Face tokenizer.
        text_format: The lengths of the training run.
        limit_length: Returns the greatest length that the model takes, up to its argument.
    """

    def __init__(self, tokenizer: Any, text_format: TextFormat, limit_length: Callable[[int], int]) -> None:
        self._tokenizer = tokenizer
        self._token_limit = select_token_limit(text_format.token_limit, tokenizer.model_max_length)
        if self._token_limit:  # The model has taken longer texts if the validation data is not truncated.
            self._token_limit = max(self._token_limit, text_format.longest_length)
        self._padded_length = text_format.padded_length or 0
        self._verified_length = text_format.longest_length
        self._limit_length = limit_length

    def __call__(self, *texts: str) -> dict[str, Any]:
        encoding = self._encode_texts(texts, self._token_limit)
        length = len(encoding["input_ids"])
        if length < self._padded_length:
            return self._encode_texts(texts, self._padded_length, padding="max_length")
        if length <= self._verified_length:
            return encoding
        self._verified_length = self._limit_length(length)
        if self._verified_length == length:
            return encoding
        self._token_limit = self._verified_length
        return self._encode_texts(texts, self._token_limit)

    def truncate_texts(self, *texts: str) -> Sequence[str]:
        """Return the part of each of `texts` whose tokens are within the limit."""
        self(*texts)  # finds the model's limit
        if (
            not self._token_limit
            or len(self._encode_texts(texts, None, verbose=False)["input_ids"]) <= self._token_limit
        ):
            return texts
        if not self._tokenizer.is_fast:  # It gives no offsets.
            encodings = [self._encode_texts([text], self._token_limit) for text in texts]
            return [self._tokenizer.decode(each["input_ids"], skip_special_tokens=True) for each in encodings]
        encoding = self._tokenizer(
            *texts, truncation=True, max_length=self._token_limit, return_offsets_mapping=True
        )
        tokens = list(zip(encoding.sequence_ids(), encoding["offset_mapping"], strict=True))
        parts = []
        for index, text in enumerate(texts):
            spans = [span for sequence_index, span in tokens if sequence_index == index]
            parts.append(text[spans[0][0] : spans[-1][1]] if spans else "")
        return parts

    def _encode_texts(self, texts: Sequence[str], max_length: int | None, **options: Any) -> dict[str, Any]:
        if max_length is not None:
            options |= {"truncation": True, "max_length": max_length}
        return dict(self._tokenizer(*texts, **options))


def select_text_columns(row: Any) -> dict[Any, Any]:
    """Return the column `text`, or else the texts that are neither labels nor identifiers."""
    if not isinstance(row, Mapping):
        return {}
    if "text" in row:
        return {"text": row["text"]}
    return {
        key: value
        for key, value in row.items()
        if (value is None or isinstance(value, str))
        and key not in LABEL_NAMES
        and not str(key).endswith("id")
    }


def select_token_limit(*limits: int | None) -> int | None:
    """Return the lowest of the `limits` that are set."""
    return min((int(limit) for limit in limits if limit and limit < _MAX_PLAUSIBLE_LIMIT), default=None)


def find_truncation_length(lengths: Sequence[int]) -> int | None:
    """Return the `max_length` at which texts with these token counts were cut, or None if they were not.

    Truncation makes the greatest length much more frequent than those just below it.
    """
    distinct_lengths, counts = np.unique(lengths, return_counts=True)
    if len(counts) < 2 or counts[-1] < _MIN_TRUNCATED_COUNT:
        return None
    neighbor_count = counts[:-1][-_NEIGHBOR_LENGTH_COUNT:].mean()
    return int(distinct_lengths[-1]) if counts[-1] > _MIN_TRUNCATION_EXCESS * neighbor_count else None
