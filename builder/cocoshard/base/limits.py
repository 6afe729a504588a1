"""The limits that the docs state. Past one, input is refused at once."""

JSON_NESTING = 100
EXTRA_COLUMNS = 256
IMAGE_BYTES = 1 << 30
JSON_BYTES = 64 << 30
TABLE_COLUMNS = 4096
