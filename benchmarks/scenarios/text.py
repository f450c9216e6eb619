"""A text corpus made of the standard library's docstrings, with its tokenizers and a corruption."""

import ast
import re
import sysconfig
import zlib
from pathlib import Path

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HASH_VOCABULARY_SIZE = 4000
CHARACTER_DROP_PROBABILITY = 0.08


def _read_docstrings(package):
    """Return all docstrings of a standard library package, except those of its tests, as one string."""
    docstrings = []
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("**/*.py")):
        if "test" in path.parent.name.split("_"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
                docstrings.append(ast.get_docstring(node) or "")
    return " ".join(docstrings)


def load_hashed_passages(package, length=16):
    """Return the package's docstrings as word hashes, with shape (passage count, `length`)."""
    words = re.findall("[a-z]+", _read_docstrings(package).lower())
    token_ids = torch.tensor([zlib.crc32(word.encode()) % HASH_VOCABULARY_SIZE for word in words])
    return token_ids[: len(token_ids) // length * length].view(-1, length)


def sample_passages(packages, rng):
    """Return shuffled passages of 8 to 20 words, and each one's index in `packages`."""
    samples = []
    for label, package in enumerate(packages):
        words = _read_docstrings(package).split()
        for start in range(0, len(words) - 20, 20):
            samples.append((" ".join(words[start : start + rng.randint(8, 20)]), label))
    rng.shuffle(samples)
    return [text for text, _ in samples], torch.tensor([label for _, label in samples])


def tokenize_texts(texts):
    """Return MiniLM's token ids, padded with 0 or truncated to 32 tokens. It needs transformers."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoding = tokenizer(texts, padding="max_length", truncation=True, max_length=32, return_tensors="pt")
    return encoding["input_ids"]


def add_typing_errors(texts, rng):
    """Drop characters at random."""
    return [
        "".join(character for character in text if rng.random() > CHARACTER_DROP_PROBABILITY)
        for text in texts
    ]
