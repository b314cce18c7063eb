"""The program fuzzer.

`spellings` writes programs that must fuse, `edits` changes one thing in them, `oracle` compares a program with eager,
and `rules` takes legality rules away. `make fuzz` runs many programs.
"""
