"""The markup, styles and scripts that `gallery/page.py` puts into one file."""
