"""The commands of the original kbench: `run`, `benchmark`, `harness` and `workflow`."""
