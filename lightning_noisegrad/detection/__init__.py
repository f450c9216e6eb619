"""Out-of-distribution (OOD) detection: the scores, their fitting and their AUC."""
