"""Synthetic evaluation records, for tests that need a history and no model."""


def build_record(epoch, accuracy=0.9, confidence=0.8, gain=0.8, ood_accuracy=None, null_error=0.018, **aucs):
    """Return the record of one evaluation. `aucs` maps the name of each OOD set to its Fisher AUC.

    `accuracy` is that of the validation set. The other values apply to every OOD set.
    """
    sets = {
        name: {
            "auc": {"fisher": auc, "gain": gain},
            "error": {"fisher": 0.015, "gain": 0.015},
            "parts": {},
            "null_error": null_error,
            "confidence": confidence,
            "accuracy": ood_accuracy,
        }
        for name, auc in aucs.items()
    }
    return {
        "task": "multiclass",
        "epoch": epoch,
        "step": epoch,
        "accuracy": accuracy,
        "chance": 0.5,
        "at_chance": accuracy < 0.55,
        "validation_loss": 0.3,
        "training_loss": 0.3,
        "sets": sets,
    }
