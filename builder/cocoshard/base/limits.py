"""The limits that the docs state. Past one, input is refused at once."""

JSON_NESTING = 100
EXTRA_COLUMNS = 256
IMAGE_BYTES = 1 << 30
JSON_BYTES = 64 << 30
LABEL_BYTES = 64 << 20
# A LabelMe file may hold its image.
LABELME_BYTES = 256 << 20
YAML_BYTES = 4 << 20
# How far a YOLO class number may go past the last name.
UNNAMED_CLASSES = 10_000
TABLE_COLUMNS = 4096
