"""Harbor's formats, which `swe` and `tb2` share: tasks, registries and jobs."""
