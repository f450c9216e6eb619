"""Networks with their training, validation and out-of-distribution (OOD) data."""
