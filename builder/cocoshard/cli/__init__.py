"""The command line. It imports a command only to run it, so that `--help` answers at once."""
