"""tau2-bench: as tau-bench, with a customer who has tools too."""
