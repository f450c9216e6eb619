"""Data sources that have no length and no random access."""

from torch.utils.data import IterableDataset


class StreamDataset(IterableDataset):
    """Yields `items` in order."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class BatchIterable:
    """A source of `batches` that is not a `DataLoader`, and only defines `__iter__`."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)


class OnePassDataset(IterableDataset):
    """Yields each of `items` once, however often it is iterated over."""

    def __init__(self, items):
        self.iterator = iter(items)

    def __iter__(self):
        return self.iterator
