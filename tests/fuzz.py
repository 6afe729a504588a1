"""A mutation fuzzer for the readers: every input must give rows or a `CocoshardError`.

python tests/fuzz.py json|csv|image SECONDS [SEED]
"""

import faulthandler
import json
import random
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cocoshard
from support.sources import annotation, coco, image, picture, write_source

_JSON = coco(
    [image(1, license=None), image("2", tags=["a"])],
    [
        annotation(
            1, 1, segmentation=[[1, 2, 3, 4, 5, 6.5]], keypoints=[1, 2, 2], attributes={"a": 1}
        ),
        {
            "image_id": "2",
            "category_id": 3,
            "segmentation": {"counts": [5, 5, 1190], "size": [30, 40]},
        },
        {"image_id": 1, "segmentation": {"counts": "55VU1", "size": [30, 40]}},
        {"id": 3, "image_id": 1, "caption": "é\n"},
        {"image_id": 1, "file_name": "1.png", "segments_info": [{"id": 1, "category_id": 1}]},
    ],
    info={"year": 2020},
    licenses=[{"name": "x"}],
)
_CSV = 'title\nfilename,a,b,c\n1.jpg,"x,""y""",1.5,true\r\n2.jpg,NA,007,\n'
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")
SEEDS = {
    "json": [
        ("coco.json", json.dumps(_JSON).encode(code)) for code in ("utf-8",) * 5 + ("utf-16",)
    ],
    "csv": [
        ("metadata.csv", _CSV.encode()),
        ("metadata.csv", _CSV.replace(",", ";").encode("utf-16")),
        ("metadata.jsonl", b'{"image_id": 1, "a": [1, {"b": 2}]}\n{"image_id": 2, "c": 0.5}\n'),
    ],
    "image": [
        ("images/1.jpg", picture(format=f, orientation=o)) for f in _FORMATS for o in (None, 6)
    ]
    + [("images/1.jpg", picture(format=f)) for f in ("GIF", "BMP", "PPM", "JPEG2000")],
}
_TOKENS = [
    *b'{ } [ ] " , : ; \\ - . null true'.split(),
    *b'NaN 1e999 -1 0 [] {} "" \\ud800 \\u0000 \xff \x00 \xff\xff\xff\xff'.split(),
    *(b"\n", b"\r", b"\t", b"9" * 30, b"9" * 5000, b"[" * 120, b"\x7f\xff\xff\xff", b"\0\0\0\0"),
]
_VALUES = [
    None,
    True,
    -1,
    0,
    2**63,
    10**400,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "\0",
    [],
    {},
    [[]],
    [None],
    {"": 0},
]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        piece = rng.choice((rng.choice(_TOKENS), rng.randbytes(1), data[other : other + 30], b""))
        data[start : start + rng.choice((0, 1, len(piece), len(piece), 8))] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def mutate_value(value, rng):
    """Byte changes mostly break the syntax; this reaches the code behind the parser."""
    if rng.random() < 0.015:
        return rng.choice(_VALUES)
    if isinstance(value, dict):
        return {k: mutate_value(v, rng) for k, v in value.items() if rng.random() > 0.015}
    return [mutate_value(item, rng) for item in value] if isinstance(value, list) else value


def try_input(folder, name, data):
    """Whether it gave rows. If it did, they must be whole and equal to the source."""
    shutil.rmtree(folder, ignore_errors=True)
    source = write_source(folder / "source", files={name: data})
    try:
        cocoshard.build(source, folder / "out", workers=1)
    except cocoshard.CocoshardError:
        return False
    assert cocoshard.verify(folder / "out", against=source).differences == ()
    for layout in ("source", "coco"):
        cocoshard.export(folder / "out", folder / f"as-{layout}", layout=layout)
    return True


def inputs(reader, seed):
    rng = random.Random(seed)
    while True:
        name, data = rng.choice(SEEDS[reader])
        if reader == "json" and rng.random() < 0.6:
            yield name, json.dumps(mutate_value(_JSON, rng)).encode()
        else:
            yield name, mutate_bytes(data, rng)


def main(reader, seconds, seed="0"):
    warnings.filterwarnings("ignore", module="PIL")
    end, outcomes = time.monotonic() + float(seconds), {True: 0, False: 0, "faults": 0}
    with tempfile.TemporaryDirectory() as folder:
        for name, data in inputs(reader, int(seed)):
            if time.monotonic() > end:
                break
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                outcomes[try_input(Path(folder, "case"), name, data)] += 1
            except Exception:
                outcomes["faults"] += 1
                print(f"{name} = {data[:3000]!r}\n{traceback.format_exc(limit=-2)}")
    print(f"{outcomes[True]} gave rows, {outcomes[False]} an error, {outcomes['faults']} a fault")
    return bool(outcomes["faults"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
