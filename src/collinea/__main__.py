"""Runs the command line, as `python -m collinea`."""

from collinea.cli.app import main

main()
