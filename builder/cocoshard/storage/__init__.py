"""Folders and object stores behind one small interface, with retries and clear errors."""
