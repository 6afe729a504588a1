"""Steps that map a source to a source, one a module. `pipeline/prepare.py` lists them in order."""
