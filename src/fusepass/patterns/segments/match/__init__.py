"""Reads a site: its `segments`, then its `arithmetic`, with the `tables` and the `norm` that go into that."""
