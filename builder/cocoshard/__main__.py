"""`python -m cocoshard`."""

from cocoshard.cli.main import main

main()
