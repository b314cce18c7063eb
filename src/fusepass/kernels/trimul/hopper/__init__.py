"""The forward's two projections in Gluon, for large inputs of the usual widths. `config` says which calls they take.

Their programs are persistent, one or two a multiprocessor. Both start while the kernel before them ends, and so wait
for it before they touch what it writes.
"""
