"""The groups and an export's receipt, at sizes that are read and written in pieces."""

import json

from cocoshard.dataset.groups import Groups
from cocoshard.exporting.receipt import Receipt

# Each ends as a member might, in the hope that the text is cut there.
KEYS = [f"{n:06}{end}" for n in range(9000) for end in ('":"train",', 'a"],', "\\", '"],"é' * 20)]


def test_groups_come_back_whatever_their_keys():
    groups = {key: ("train", "test", "é")[n % 3] for n, key in enumerate(sorted(KEYS))}
    read = Groups(json.dumps(groups, separators=(",", ":")).encode())
    assert dict(read.items()) == json.loads(read.encode()) == groups


def test_a_receipt_keeps_what_was_not_entered_again():
    earlier = {key: ["0a", f"{n:x}"] for n, key in enumerate(KEYS)}
    receipt = Receipt(json.dumps(earlier, separators=(",", ":")).encode())
    assert receipt.earlier(KEYS[-1]) == earlier[KEYS[-1]]
    new = {key: ["ff"] for key in (*KEYS[::2], "new")}
    for key, checksums in new.items():
        receipt.enter(key, checksums)
    receipt.forget(KEYS[1])
    del earlier[KEYS[1]]
    assert json.loads(receipt.encode()) == earlier | new
