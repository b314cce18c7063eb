"""What every kernel needs in order to run: launch plans, the launcher, the interpreter, and what differs by release."""
