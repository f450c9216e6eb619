"""The one trade-off between detection and accuracy, which ranks validations, final weights and runs."""

DEFAULT_ACCURACY_WEIGHT = 2.0


def compute_selection_score(auc: float, metric: float, accuracy_weight: float) -> float:
    """Return `auc + accuracy_weight * metric`. It is linear, so it also applies to differences."""
    return auc + accuracy_weight * metric
