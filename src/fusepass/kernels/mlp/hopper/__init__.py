"""The mlp's forward in Gluon, for Hopper. It reads the same packed parameters as the portable kernel."""
