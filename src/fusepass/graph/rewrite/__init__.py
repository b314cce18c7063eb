"""Checks that a match may be replaced, chooses among those that overlap, and edits Dynamo's graph."""
