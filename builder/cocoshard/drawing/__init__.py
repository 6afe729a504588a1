"""A row as a picture with marks on it, for the preview and the card's contact sheet."""
