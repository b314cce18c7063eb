"""The `fusepass` command, `explain`, `verify` and the demo.

cli.py               reads the command line
command.py           finds the Python program of the command that follows, and executes it
run.py               `fusepass run`, and its summary
explain_command.py   `fusepass explain`, and its report
autocompile.py       applies `compile_blocks` to the command's models, for both
interception.py      stands in for `torch.compile`, for `fusepass explain`
workers.py           sets those two up, also in the processes that the command starts, with startup/
journal.py           collects what happened in all of them
"""
