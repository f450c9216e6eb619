"""Each task's validation metric, computed by scikit-learn."""

import torch
from sklearn.metrics import balanced_accuracy_score, r2_score


@torch.no_grad()
def compute_reference_metric(model, problem, x, y):
    """Return the R² of a regression `problem`, or else the balanced accuracy, on inputs `x`, labels `y`."""
    outputs = model(x)
    if problem.task == "regression":
        if outputs.ndim > 2:
            return r2_score(y.flatten(), outputs.flatten())
        return r2_score(y.view(len(outputs), -1), outputs.view(len(outputs), -1))
    if problem.task == "multilabel":
        accuracies = [
            balanced_accuracy_score(labels.flatten() > 0, logits.flatten() > 0)
            for labels, logits in zip(y.unbind(1), outputs.unbind(1), strict=True)
        ]
        return sum(accuracies) / len(accuracies)
    if problem.task == "tokens":
        predictions = outputs.argmax(-1)
    elif outputs.shape[1] == 1:
        predictions = outputs[:, 0] > 0
    else:
        predictions = outputs.argmax(1)
    is_labelled = (y.long() >= 0) & (y.long() < 255)  # -100 and 255 are the ignored labels
    return balanced_accuracy_score(y[is_labelled], predictions[is_labelled])
