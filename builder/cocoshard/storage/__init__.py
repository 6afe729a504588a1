"""Folders, object stores and Hub repos behind one small interface, with retries and errors."""
