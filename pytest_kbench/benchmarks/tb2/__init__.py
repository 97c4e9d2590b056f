"""`tb2`: Terminal-Bench 2, and any other task in Harbor's format."""
