"""The default data set with a custom format for each item."""

from torch.utils.data import DataLoader

from tests.helpers.synthetic_data import make_blobs
from tests.helpers.training import run_fit


def build_item_loader(make_item, count=120, seed=1, **loader_options):
    """Return a loader of `make_item(x, y)` for each sample of `make_blobs(count, seed)`."""
    items = [make_item(x, y) for x, y in zip(*make_blobs(count, seed), strict=True)]
    return DataLoader(items, 32, **loader_options)


def fit_on_items(make_item, module, *callbacks, **loader_options):
    """Fit `module` on items of the format `make_item(x, y)`, and return the Trainer."""
    train_loader = build_item_loader(make_item, 192, 2, **loader_options)
    val_loader = build_item_loader(make_item, **loader_options)
    return run_fit(*callbacks, module=module, train=train_loader, val=val_loader)
