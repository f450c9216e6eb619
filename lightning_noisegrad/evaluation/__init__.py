"""The stages that compute an immutable `EvaluationResult` from weights and data, without a Trainer."""
