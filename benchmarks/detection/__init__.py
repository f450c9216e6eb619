"""How well out-of-distribution (OOD) inputs are detected."""
