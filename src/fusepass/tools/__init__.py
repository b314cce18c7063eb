"""The `fusepass` command, `explain`, `verify` and the demo."""
