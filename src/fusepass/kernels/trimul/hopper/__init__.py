"""Stages 1 and 3 in Gluon, for large inputs of the usual widths: persistent programs, one or two a multiprocessor.

`project` joins the roles `normalize` and `multiply`. `output` keeps its weights and vectors in shared memory, where
`staging` puts them. `plan` says which calls they take. Both start while the kernel before them ends, and so wait for it
before they touch what it writes.
"""
