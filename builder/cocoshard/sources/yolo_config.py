"""What a YOLO source says of its classes and splits, in a YAML, a `.data` file or plain lists."""

import io
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.packed import Indices, lots
from cocoshard.base.problems import Note
from cocoshard.base.split_names import (
    MAY_BE_LIST,
    exact_meaning,
    folder_split,
    is_trainval,
    listed_split,
    split_name,
    split_order,
)
from cocoshard.base.text import decode_text, flag, listed, shown
from cocoshard.base.values import Record
from cocoshard.rows.arrays import indices
from cocoshard.rows.labels import placeholder
from cocoshard.sources.files.image_names import (
    TailIndex,
    as_prefix,
    base_name,
    folded,
    holds_derived,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import CONFIG_ENDINGS, path_parts, require_small
from cocoshard.sources.label_index import ImageIndex
from cocoshard.sources.labels import (
    ENDINGS,
    NAMES_FILE,
    chosen_files,
    contradicts,
    files_ending,
    folder_of,
    head_of,
    split_by_folders,
    with_parents,
)

# Keys of a YAML or a `.data` file that are not splits.
_SETTINGS = frozenset(
    "path names nc classes download backup eval results top kpt_shape kpt_names flip_idx "
    "channels roboflow yaml_file minival label_mapping last_number".split()
)
_DATASET_KEY = re.compile(r"""(?im)^[\s{"']*(names|train|kpt_shape|last_number)["']?\s*[:=]""")
_OTHER_KEY = re.compile(r"^(epochs|backbone|stride)\s*:", re.MULTILINE)
_LIST_ENDINGS = (".txt", ".list")
_OTHER_TASK = re.compile(r"ImageSets/(?!Main/)[^/]+/", re.IGNORECASE)
_NOTHING = ("", "~", "null", "None")


@dataclass
class Config:
    """An Ultralytics YAML or a Darknet `.data` file. A source without one has the defaults."""

    path: str = ""
    # The paths that each key names, as written.
    splits: dict[str, list[str]] = field(default_factory=dict)
    # The folder that they start from, on the machine where the file was written.
    root: str = ""
    names: dict[int, str] = field(default_factory=dict)
    names_file: str = ""
    class_count: int = 0
    # How many keypoints an object has, and how many numbers each.
    keypoints: tuple[int, int] | None = None
    flips: list[int] | None = None
    keypoint_names: Record = field(default_factory=dict)
    channels: int | None = None
    # The field that one more number after a row's shape is.
    last_number: str = ""


def _text_of(listing: Listing, path: str) -> str:
    require_small([entry := listing.tree.files[path]], limits.LABEL_BYTES)
    text = decode_text(entry.read(), path, listing.options.metadata_encoding)
    return re.sub(r"\r\n?", "\n", text)


def find_configs(listing: Listing) -> Iterator[Config]:
    """The files that describe a dataset, which a run's or a model's YAML does not."""
    for path in chosen_files(listing, *CONFIG_ENDINGS):
        entry = listing.tree.files[path]
        head = head_of(entry).replace(b"\0", b"").replace(b"\r", b"\n").decode("ascii", "ignore")
        keys = {key.lower() for key in _DATASET_KEY.findall(head)}
        if keys and ({"names", "train"} <= keys or not _OTHER_KEY.search(head)):
            require_small([entry], limits.YAML_BYTES)
            parse = _parse_darknet if path.lower().endswith(".data") else _parse_yaml
            if config := parse(path, _text_of(listing, path)):
                yield config


def _parse_darknet(path: str, text: str) -> Config:
    pairs = re.findall(r"^[ \t]*([^#;=\r\n]+)=(.*)", text, re.MULTILINE)
    members = {key.strip(): value.strip() for key, value in pairs}
    count = _whole(members.get("classes")) or 0
    return Config(path, _splits(members), names_file=members.get("names", ""), class_count=count)


def _parse_yaml(path: str, text: str) -> Config | None:
    import yaml  # Slow to import, and a COCO source does not need it.

    try:
        # This loader builds only text, lists and maps: it runs nothing, and `no` stays a word.
        documents = list(yaml.load_all(text, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        why = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())[:300]
        raise SourceError(f"{path} is not valid YAML ({why}). Mend it.") from None
    members = documents[0] if documents and type(documents[0]) is dict else {}
    splits, names = _splits(members), members.get("names")
    if not (splits or names or members.keys() & {"kpt_shape", "last_number"}):
        return None
    root, count = members.get("path"), _whole(members.get("nc")) or 0
    config = Config(path, splits, root if type(root) is str else "", class_count=count)
    config.channels = _whole(members.get("channels"))
    config.last_number = members.get("last_number", "")
    if config.last_number not in ("", "score", "track_id"):
        raise SourceError(f"{path}: `last_number` must be score or track_id. Mend it.")
    if type(names) is str:
        config.names_file = "" if names in _NOTHING else names
    elif names:
        config.names = _names(path, names)
    if (shape := members.get("kpt_shape", "")) not in _NOTHING:
        points, numbers = map(_whole, shape) if type(shape) is list and len(shape) == 2 else (0, 0)
        if not (points and numbers and numbers in (2, 3)):
            raise SourceError(f"{path}: `kpt_shape` must be like [17, 3] or [17, 2]. Mend it.")
        config.keypoints = (points, numbers)
    if type(flips := members.get("flip_idx")) is list:
        config.flips = [index for index in map(_whole, flips) if index is not None]
    if type(keypoint_names := members.get("kpt_names")) is dict:
        config.keypoint_names = keypoint_names
    return config


def _whole(text: Any) -> int | None:
    match = re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", text) if type(text) is str else None
    return int(match[1]) if match else None


def is_setting(key: str) -> bool:
    """Whether a config's key is no split, as `masks_dir` is none, though it leads to images.

    An export ends the name of a split that would be taken for one with `_split`.
    """
    return key.lower() in _SETTINGS or (holds_derived(key) and not key.endswith("_split"))


def _splits(members: Record) -> dict[str, list[str]]:
    """The paths under each key that is not a setting."""
    splits = {}
    for key, value in members.items():
        values = value if type(value) is list else [value]
        paths = [path for path in values if type(path) is str and path not in _NOTHING]
        if paths and not is_setting(key):
            splits[key] = paths
    return splits


def _names(path: str, names: list[Any] | Record) -> dict[int, str]:
    """The class names by number, from a YAML's `names`."""
    pairs = names.items() if isinstance(names, dict) else ((str(n), v) for n, v in enumerate(names))
    found = {}
    for key, name in pairs:
        if type(name) is dict and len(name) == 1 and _whole(*name) is not None:  # `- 0: cat`
            ((key, name),) = name.items()
        number = _whole(key)
        if number is None or number >= len(names) + limits.UNNAMED_CLASSES or type(name) is not str:
            raise SourceError(
                f"{path}: `names` must be a list of names, or a map from class numbers to names, "
                f"and its entry {shown(key)} is not. Mend it."
            )
        found[number] = name
    return found


def names_in(listing: Listing, paths: Sequence[str]) -> dict[int, str]:
    """The class names by number, from files with a name on each line. They must agree."""
    names: dict[int, str] = {}
    for path in paths:
        for number, line in enumerate(_text_of(listing, path).split("\n")):
            if (name := line.strip()) and names.setdefault(number, name) != name:
                raise SourceError(
                    f"Class {number} is both {shown(names[number])} and {shown(name)} in "
                    f"{listed(paths)}. Keep the right file; or, if these "
                    "are separate exports, join them with `cocoshard add`."
                )
    return names


def names_files(paths: Sequence[str], config: Config, folders: set[str]) -> list[str]:
    """The files of class names: the config's, else those in or above `folders`, else any."""
    wanted = base_name(config.names_file)
    named = [path for path in paths if posixpath.basename(path) == wanted]
    paths = named or [path for path in paths if NAMES_FILE.fullmatch(posixpath.basename(path))]
    above = with_parents(folders)
    near = [path for path in paths if posixpath.dirname(path) in above] or paths
    usual = [p for p in near if posixpath.basename(p).lower() in ("classes.txt", "obj.names")]
    return usual or near


def categories_of(config: Config, count: int, note: Note) -> dict[int, Record]:
    """A category for each number under `count`. Names are made to differ, to keep the indices."""
    categories, taken, repeated = {}, set(), []
    for number in range(count):
        name = own = config.names.get(number) or placeholder(str(number))
        while name in taken:
            name = f"{name}-{number}"
        if name != own:
            repeated.append(shown(name))
        taken.add(name)
        categories[number] = {"id": number, "name": name}
        if config.keypoints:
            categories[number] |= _keypoint_facts(config, config.keypoints[0], number, own)
    if repeated:
        note(f"Classes share a name. To keep their numbers, they became {listed(repeated, 5)}.")
    return categories


def _keypoint_facts(config: Config, count: int, number: int, name: str) -> Record:
    facts: Record = {"flip_idx": config.flips} if len(config.flips or ()) == count else {}
    names = config.keypoint_names.get(str(number), config.keypoint_names.get(name))
    if type(names) is list and len(names) == count and set(map(type, names)) == {str}:
        facts["keypoints"] = names
    return facts


def divide(listing: Listing, index: ImageIndex, configs: list[Config], note: Note) -> "Division":
    """How the images are divided, by the one config that describes them or else by lists."""
    found = [Division(listing, index, config) for config in configs or [Config()]]
    found = [own for own in found if own.splits.any()] or found
    # Darknet's file says less than a YAML beside it.
    found = [own for own in found if not own.config.path.endswith(".data")] or found
    facts = [(own.config.names, own.config.keypoints, list(own.splits)) for own in found]
    division, path = found[0], found[0].config.path
    if any(other != facts[0] for other in facts[1:]):
        raise SourceError(
            f"Found several YOLO datasets: {listed(own.config.path for own in found)}. Choose one, "
            f"such as with {flag('--annotations', path)}, or join them with `cocoshard add`."
        )
    if unfound := listed(division.unfound, 3):
        note(f"{path}: no images are at {unfound}, so the folders' names decide.")
    if not division.splits.any():
        division.add_plain_lists()
    return division


class Division:
    """The images that a config's or a list's paths mean, though those are usually stale."""

    def __init__(self, listing: Listing, index: ImageIndex, config: Config) -> None:
        self.config, self._listing, self._index = config, listing, index
        self._texts = files_ending(listing, *_LIST_ENDINGS)
        self._folders = with_parents(index.folders)
        # The split of each of the index's images, or "". If none has one, their folders decide.
        self.splits: npt.NDArray[np.object_] = np.full(len(index.paths), "", object)
        # The lists of images that were read.
        self.lists: list[str] = []
        # A list, one of its lines, its split, and the images that fit the line if not just one.
        self.lost: list[tuple[str, str, str, list[str]]] = []
        # How many images were listed for a split and then for another.
        self.repeated: Counter[tuple[str, str]] = Counter()
        # Keys of the config whose paths lead nowhere.
        self.unfound: list[str] = []
        self._add_config(config)

    def _add_config(self, config: Config) -> None:
        near, unfound = posixpath.dirname(config.path), set()
        splits = {key: exact_meaning(key) or split_name(key) for key in config.splits}
        keys = sorted(splits, key=lambda key: split_order(splits[key]))
        for key, value in [(k, path) for k in keys for path in config.splits[k]]:
            split, is_list = splits[key], value.lower().endswith(_LIST_ENDINGS)
            place = self._place(config.root, value, near, is_list)
            if place is None:
                # Roboflow names a test folder whether or not there is one.
                if split in ("train", "validation"):
                    self.unfound.append(f"{key}: {shown(value)}")
                unfound.add(split)
            elif is_list:
                if exact_meaning(key) or self._is_image_list(place):
                    self._add_list(place, split)
            elif exact_meaning(key):
                self._add(self._images_in(place), split)
            # A key such as `root` or `train_labels` may lead to images too, and is no split.
            elif self.splits.any() or key.lower() in value.lower():
                images = self._images_in(place)
                if not self.splits[images].any():
                    self._add(images, split)
        # A folder may have been renamed, as from `valid` to `val`.
        if self.unfound and self.splits.any():
            images = self._images_in(near)
            images = images[self.splits[images] == ""]
            named = (split_by_folders(path[len(near) :]) for path in self._index.paths.take(images))
            self.splits[images] = [own if own in unfound else "" for own in named]

    def add_plain_lists(self) -> None:
        """Divide by `train.txt` and the like, in place of a config that gives no split."""
        self.lost, self.lists, config_lists = [], [], self.lists
        named = (
            (listed_split(posixpath.basename(p)), p) for p in self._texts.matching(MAY_BE_LIST)
        )
        lists = [(is_trainval(p), split_order(own), p) for own, p in named if own]
        # Lists of bare stems are VOC's, and are out of date once folders divide the images.
        by_stems = not any(folder_split(folder.split("/")) for folder in self._folders)
        for is_both, (_, split), path in sorted(lists):
            if self._is_image_list(path, by_stems) and not _OTHER_TASK.search(path):
                self._add_list(path, split, "validation" if is_both else split)
        self.lists += config_lists

    def _is_image_list(self, path: str, by_stems: bool = False) -> bool:
        first = next(filter(str.strip, _text_of(self._listing, path).split("\n")), "")
        name = first.strip(' \t"')
        return name.lower().endswith(ENDINGS) or bool(by_stems and self._index.named(name, ""))

    def _place(self, root: str, value: str, near: str, is_list: bool) -> str | None:
        """The list or the folder of images with the longest tail of a path, nearest the config."""
        parts = path_parts(root) + path_parts(value)
        if not is_list and not path_parts(value):  # `train: .`
            return near
        last = folded(parts[-1])
        # Folding changes only the case of a plain name.
        pattern = rf"(?i)(^|/){re.escape(last) if last.isascii() else ''}$|[^!-$&-~][^/]*$"
        places = self._texts.matching(pattern) if is_list else self._folders
        namesakes = [place for place in places if folded(posixpath.basename(place)) == last]
        length, fits = TailIndex(namesakes, folded).best("/".join(parts))
        # Without the folder that named its split, the tail `images` could be any split's.
        dropped = parts[max(0, len(parts) - length - 1) : len(parts) - length]
        has_split = is_list or any(map(exact_meaning, parts[-length:]))
        if not has_split and any(map(exact_meaning, dropped)):
            return None
        fits = [fit for fit in fits if not contradicts(parts, fit[len(near) :].split("/"))]

        def distance(place: str) -> tuple[int, int]:
            shared = posixpath.commonprefix([path_parts(near), path_parts(place)])
            return -len(shared), place.count("/")

        fits.sort(key=distance)
        is_clear = len(fits) == 1 or (fits and distance(fits[0]) < distance(fits[1]))
        return fits[0] if is_clear else None

    def _images_in(self, folder: str) -> Indices:
        return np.flatnonzero(self._index.paths.starting_with(as_prefix(folder)))

    def _add_list(self, path: str, split: str, also: str | None = None) -> None:
        """Put a list's images in a split, but for those that are in the split `also`."""
        found, lines = [indices(())], io.StringIO(_text_of(self._listing, path))
        for lot in lots(filter(None, (line.strip().strip('"') for line in lines))):
            images, misfits = self._index.positions_named(lot, folder_of(path))
            found.append(images[self.splits[images] != also])
            if path not in self.lists:
                self.lost += ((path, line, split, fits) for line, fits in misfits)
        self.lists.append(path)
        images = np.concatenate(found)
        self._add(images[np.sort(np.unique(images, return_index=True)[1])], split)

    def _add(self, images: Indices, split: str) -> None:
        firsts = self.splits[images]
        self.splits[images[firsts == ""]] = split
        self.repeated.update((first, split) for first in firsts[(firsts != "") & (firsts != split)])
