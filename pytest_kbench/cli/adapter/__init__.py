"""`kbench adapter`: making and checking adapters."""
