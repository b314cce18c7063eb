"""What all patterns share. A graph goes through the three packages in this order.

trace/     runs Dynamo's graph on fake tensors, and records the ATen ops behind each node
match/     the terms and queries with which a pattern reads that trace, and the `Fusion` that it gives back
rewrite/   checks each `Fusion`, chooses among those that overlap, and edits Dynamo's graph
"""
