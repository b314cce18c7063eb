"""Turns Dynamo's graph into the shadow trace: the ATen ops behind each node, with their writes."""
