"""The package's version, which `setup.cfg` reads."""

VERSION = "1.0.0"
