"""A Hugging Face model on padded text, with highlighted tokens. Needs transformers.

The model is tiny and the reviews are synthetic, so it runs offline. `from_pretrained` works the same way.
"""

import random

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, DataCollatorWithPadding

from lightning_noisegrad import NoiseGradHeatmaps, NoiseGradMonitor

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
NOUNS = ["film", "plot", "cast"]
ADVERBS = ["very", "quite", "truly"]
NEGATIVE_WORDS = ["dull", "clumsy", "tedious"]
POSITIVE_WORDS = ["warm", "funny", "moving"]
FRENCH_WORDS = ["le", "est", "nul", "drole"]
TOKENS = [*SPECIAL_TOKENS, "the", "is", *NOUNS, *ADVERBS, *FRENCH_WORDS, *NEGATIVE_WORDS, *POSITIVE_WORDS]
tokenizer = BertTokenizer({token: index for index, token in enumerate(TOKENS)})


def generate_review(label):
    noun = random.choice(NOUNS)
    adverbs = random.choices(ADVERBS, k=random.randrange(4))
    adjective = random.choice(POSITIVE_WORDS if label else NEGATIVE_WORDS)
    return {**tokenizer(" ".join(["the", noun, "is", *adverbs, adjective])), "labels": label}


def generate_french_review():
    words = random.choices(FRENCH_WORDS + NOUNS, k=random.randrange(4, 8))
    return tokenizer(" ".join(words))


def create_loader(review_count):
    reviews = [generate_review(label=index % 2) for index in range(review_count)]
    return DataLoader(reviews, 32, collate_fn=DataCollatorWithPadding(tokenizer))


class SentimentClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=len(TOKENS), **sizes))

    def forward(self, **inputs):
        return self.bert(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.002)


pl.seed_everything(0)
train_loader = create_loader(640)
val_loader = create_loader(200)
french_reviews = [generate_french_review() for _ in range(100)]

heatmaps = NoiseGradHeatmaps(decode=tokenizer.decode, class_names=["negative", "positive"])
monitor = NoiseGradMonitor(unusual={"French": french_reviews}, heatmaps=heatmaps)
pl.Trainer(max_epochs=3, callbacks=[monitor]).fit(SentimentClassifier(), train_loader, val_loader)
