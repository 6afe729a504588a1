"""A dataset's rules: what `curate`, `remove` and `move` did holds for whatever comes later."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.joins import is_in
from cocoshard.base.options import Condition, Curation, SplitOptions
from cocoshard.base.packed import Mask
from cocoshard.base.split_names import split_name
from cocoshard.base.values import digest
from cocoshard.dataset.manifest import Rule
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import HASH
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME
from cocoshard.sources.source import Images, Source


class Picture(NamedTuple):
    """An image that a rule is about. It has no name, since a rule may be there to be rid of one."""

    # Of its file as it first came; the hash is in hex.
    size: int
    content: str
    # Where the dataset had the same bytes twice, the `copy_key` of the one that is meant.
    copy: str = ""


@dataclass(frozen=True)
class Rules:
    items: tuple[Rule, ...] = ()
    # By the number of their rule. Those of a `--where` are the ones that it removed for a cell.
    pictures: Mapping[int, Sequence[Picture]] = field(default_factory=dict)
    # These two are as in a manifest.
    made: int = 0
    requests: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset | None) -> "Rules":
        if dataset is None:
            return cls()
        manifest, pictures = dataset.manifest, {}
        if "pictures" in manifest.attachments:
            data = dataset.attachment("pictures")
            pictures = msgspec.json.decode(data, type=dict[int, list[Picture]])
        return cls(manifest.rules or (), pictures, manifest.rules_made, manifest.requests)

    def fields(self) -> dict[str, Any]:
        """As a manifest has them."""
        return {"rules": self.items, "rules_made": self.made, "requests": self.requests}

    def adding(
        self,
        curation: Curation = Curation(),
        pictures: Sequence[Picture] = (),
        split: str | None = None,
        erases: bool = False,
    ) -> "Rules":
        rule = Rule(self.made + 1, curation, 0 if curation else len(pictures), split, erases=erases)
        named = {**self.pictures, rule.number: pictures} if pictures else self.pictures
        return replace(self, items=(*self.items, rule), pictures=named, made=rule.number)

    def erasing(self, pictures: Iterable[Picture], number: int = 0) -> "Rules":
        """With a rule that erases these pictures, and has at least this number."""
        own = sorted({picture._replace(copy="") for picture in pictures})
        rules = replace(self, made=max(self.made, number - 1))
        return rules.adding(pictures=own, erases=True) if own else self

    @property
    def erased(self) -> Counter[Picture]:
        """A picture is erased twice if it came back while its first rule was lifted."""
        erasing = (rule for rule in self.items if rule.erases)
        return Counter(picture for rule in erasing for picture in self.pictures[rule.number])

    def having_removed(self, curation: Curation, pictures: Iterable[Picture]) -> "Rules":
        """With some more pictures that the last rule of this curation has removed for a cell."""
        number = max(rule.number for rule in self.items if rule.curation == curation)
        own = sorted({*self.pictures.get(number, ()), *pictures})
        return replace(self, pictures={**self.pictures, number: own}) if own else self

    def without(self, numbers: Iterable[int]) -> "Rules":
        lifted = set(numbers)
        return replace(
            self,
            items=tuple(rule for rule in self.items if rule.number not in lifted),
            pictures={n: own for n, own in self.pictures.items() if n not in lifted},
        )

    def inheriting(self, theirs: "Rules") -> "Rules":
        """A copy's rules: those of the dataset that it copies, and then its own."""
        inherited = (msgspec.structs.replace(rule, is_inherited=True) for rule in theirs.items)
        requests = tuple(dict.fromkeys([*theirs.requests, *self.requests]))
        rules = replace(theirs, items=tuple(inherited), requests=requests)
        for rule in self.items:
            if not rule.is_inherited:
                rules = replace(rules, made=max(rules.made, rule.number - 1))
                pictures = self.pictures.get(rule.number, ())
                rules = rules.adding(rule.curation, pictures, rule.split, rule.erases)
        return replace(rules, made=max(rules.made, self.made))

    @property
    def frozen(self) -> list[str]:
        return [rule.split for rule in self.items if rule.split and not rule.pictures]

    @property
    def sizes(self) -> set[int]:
        """Only a file of one of these sizes can be a picture that a rule names."""
        return {picture.size for pictures in self.pictures.values() for picture in pictures}

    def removed(self) -> Iterator[bytes]:
        """The hashes of the pictures that stay out."""
        for rule in self.items:
            if rule.pictures and not rule.split:
                yield from (bytes.fromhex(own.content) for own in self.pictures[rule.number])

    def steps(self) -> tuple[Curation, ...]:
        """Its curations in order. Those that can be are one, since each takes a pass of its own."""
        steps: list[Curation] = []
        for curation in filter(None, (rule.curation for rule in self.items)):
            if steps and (both := steps[-1].then(curation)):
                steps[-1] = both
            else:
                steps.append(curation)
        return tuple(steps)

    def fates(self, images: Images, hashes: pa.Array) -> dict[int, str | None]:
        """For each row that a rule names, by its position: its split, or None if it stays out."""
        named = {
            (picture.content, picture.copy): (rule.number, rule.split)
            for rule in self.items
            if rule.pictures
            for picture in self.pictures.get(rule.number, ())
        }
        contents, found = pa.array((bytes.fromhex(own) for own, _ in named), HASH), {}
        for row in np.flatnonzero(is_in(hashes, contents)).tolist():
            own = hashes[row].as_py().hex()
            copy = copy_key(images.source_splits[row], images.names[row])
            if rules := [named[key] for key in ((own, ""), (own, copy)) if key in named]:
                found[row] = max(rules, key=lambda rule: rule[0])[1]
        return found

    def still_failing(self, source: Source, hashes: pa.Array) -> Mask:
        """Which rows' pictures a `--where` removed for a cell that this source does not give.

        Their blank would pass for another value than the one that was removed.
        """
        images, found = source.images, np.zeros(len(hashes), np.bool_)
        for rule in self.items:
            if rule.curation and rule.number in self.pictures:
                removed = (bytes.fromhex(own.content) for own in self.pictures[rule.number])
                columns = {condition.column for condition in excluding(rule.curation)}
                has_cells = np.full(len(images), columns <= set(source.schema.names))
                if not columns.isdisjoint(source.origin.table_columns.values()):
                    has_cells &= images.has_table_row
                found |= is_in(hashes, pa.array(removed, HASH)) & ~has_cells
        return found


def excluding(curation: Curation) -> list[Condition]:
    """Its conditions that remove the images with some value in a cell."""
    conditions = (condition for condition in curation.where if condition.operator == "!=")
    return [own for own in conditions if own.column not in (*ROW_COLUMNS, SOURCE_NAME)]


def copy_key(source_split: str, file_name: str) -> str:
    return digest([source_split, file_name])[:16]


def without_frozen(splitting: SplitOptions, frozen: Sequence[str]) -> SplitOptions:
    """Split options whose ratios put no image in a frozen split."""
    ratios = [(name, share) for name, share in splitting.ratios if split_name(name) not in frozen]
    if not ratios or len(ratios) == len(splitting.ratios):
        return splitting
    total = sum(share for _, share in ratios)
    return replace(splitting, ratios=tuple((name, share / total) for name, share in ratios))
