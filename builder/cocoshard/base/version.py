"""The package's version, which `setup.cfg` reads."""

VERSION = "1.1.0"
