"""The preview: which rows it shows, what it counts, and its page."""
