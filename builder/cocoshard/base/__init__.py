"""What every other layer shares: errors, problems, options and small helpers."""

# `setup.cfg` reads this.
VERSION = "2.0.0"
