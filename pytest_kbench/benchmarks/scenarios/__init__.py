"""The `scenarios` benchmark: a project's own evals, as YAML files."""
