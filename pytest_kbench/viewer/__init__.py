"""`kbench view`: the report page, served on loopback."""
