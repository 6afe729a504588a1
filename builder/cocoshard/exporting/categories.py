"""One category table for a normalised export."""

from cocoshard.base.values import Record, is_int_text
from cocoshard.coco.labels import declared_categories, name_of
from cocoshard.output.reading import Dataset


def category_table(dataset: Dataset, keep_ids: bool) -> list[Record]:
    """A record for each class index, with all that the source's tables say of the class.

    With `keep_ids`, the source's ids stay if they are integers and all files agree on them, and
    otherwise run from 1. Without, the id is the class index.
    """
    names = dataset.manifest.class_names
    records: dict[str, Record] = {name: {} for name in names}
    pairs = set()
    for tables in dataset.tables().values():
        for category_id, category in declared_categories(tables):
            if (name := name_of(category_id, category)) in records:
                pairs.add((category_id, name))
                known = records[name]
                known.update({k: v for k, v in category.items() if known.get(k) in (None, [], "")})
    source_ids = {name: int(text) for text, name in pairs if is_int_text(text)}
    is_one_to_one = len(pairs) == len(source_ids) == len(set(source_ids.values()))
    ids = source_ids if keep_ids and is_one_to_one else {}
    unused = max(ids.values(), default=0 if keep_ids else -1)
    for name in names:
        if name not in ids:
            ids[name] = unused = unused + 1
    return [{"supercategory": "object", **records[n], "id": ids[n], "name": n} for n in names]
