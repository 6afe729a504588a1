"""A dataset card as cocoshard's parts and the user's, so that rewriting one keeps the other."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash
import yaml

from cocoshard.base.errors import DatasetError
from cocoshard.base.values import Record
from cocoshard.dataset import card_text
from cocoshard.dataset.manifest import Manifest

BEGIN = "<!-- cocoshard:begin (rewritten by each build; add your own text above or below) -->"
# Each lists the repo's configs. cocoshard writes the default one, but for `_USERS_FIELDS`.
CONFIG_KEYS = ("configs", "dataset_info")
_USERS_FIELDS = ("description", "citation", "homepage", "license", "version", "default")

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", re.DOTALL)
_BEGIN = re.compile(r"<!-- cocoshard:begin.*?-->")
_END = re.compile(r"<!-- cocoshard:end([ 0-9a-f]*)-->")
_TOP_KEY = re.compile(r"^(?=[^\s#-][^\n]*?:(?:\s|$))", re.MULTILINE)
_LAST_COMMENTS = re.compile(r"^#.*\n(?:#.*\n|[ \t]*\n)*\Z", re.MULTILINE)
_TITLE = re.compile(r"^# |<h1", re.MULTILINE)
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")
_NO_TEXT = f"{BEGIN}\n<!-- cocoshard:end -->"


@dataclass(frozen=True)
class Card:
    # The YAML's text by top-level key, so that the user's spelling stays. A comment between keys
    # is its own key.
    blocks: dict[str, str] = field(default_factory=dict)
    above: str = ""
    ours: str = ""
    below: str = ""

    @classmethod
    def parse(cls, data: bytes | None, location: str) -> "Card":
        try:
            text = (data or b"").decode("utf-8-sig").replace("\r\n", "\n")
            front = _FRONT_MATTER.match(text)
            header, text = (front[1] or "", text[front.end() :]) if front else ("", text)
            blocks = _blocks(header)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise DatasetError(
                f"The YAML or text of {location} cannot be read ({reason}). Mend it."
            ) from None
        return cls(blocks, *_divided(text))

    @classmethod
    def suggested(cls, manifest: Manifest) -> "Card":
        """The user's part of a card that nobody has edited."""
        keys = card_text.suggested_yaml(manifest)
        return cls({key: yaml_block(key, value) for key, value in keys.items()}, ours=_NO_TEXT)

    def describing(self, manifest: Manifest, location: str = card_text.LOCAL_LOCATION) -> "Card":
        """With cocoshard's parts rewritten, and in a new card the suggested keys too."""
        blocks = self.blocks if self.ours else Card.suggested(manifest).blocks | self.blocks
        return replace(self, blocks=blocks).rewritten(manifest, location)

    def rewritten(self, manifest: Manifest, location: str) -> "Card":
        blocks = dict(self.blocks)
        for key, managed in card_text.managed_yaml(manifest).items():
            others = self.configs(key)
            default = {"config_name": "default", **others.pop("default", {}), **managed}
            is_alone = key == "dataset_info" and not others
            blocks[key] = yaml_block(key, default if is_alone else [default, *others.values()])
        body = card_text.body(manifest, location, with_title=not _TITLE.search(self.above))
        marks = " ".join(map(_mark, paragraphs(body)))
        ours = f"{BEGIN}\n\n{body}\n\n<!-- cocoshard:end {marks} -->"
        return replace(self, blocks=blocks, ours=ours)

    def users_part(self) -> "Card":
        blocks = {key: block for key, block in self.blocks.items() if key not in CONFIG_KEYS}
        for key in CONFIG_KEYS:
            if configs := self.configs(key):
                blocks[key] = yaml_block(key, list(configs.values()))
        return replace(self, blocks=blocks, ours=_NO_TEXT)

    def value(self, key: str) -> Any:
        return next(iter((_load(self.blocks.get(key, "")) or {}).values()), None)

    def configs(self, key: str) -> dict[str, Record]:
        """What the user has under one of `CONFIG_KEYS`, by config name."""
        value = self.value(key)
        entries = [e for e in (value if type(value) is list else [value]) if type(e) is dict]
        configs = {str(entry.get("config_name", "default")): entry for entry in entries}
        own = {k: v for k, v in configs.pop("default", {}).items() if k in _USERS_FIELDS}
        return ({"default": {"config_name": "default", **own}} if own else {}) | configs

    def render(self) -> bytes:
        text = "\n\n".join(filter(None, (self.above, self.ours, self.below)))
        return f"---\n{''.join(self.blocks.values())}---\n\n{text}\n".encode()


def is_ours(data: bytes) -> bool:
    return b"<!-- cocoshard:begin" in data


def yaml_block(key: Any, value: Any) -> str:
    # ASCII with escapes: PyYAML does not read back every character that it writes unescaped.
    return str(yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, width=1 << 20))


def paragraphs(text: str) -> list[str]:
    """Cut at blank lines, but not inside fenced code."""
    found: list[list[str]] = [[]]
    fence = ""
    for line in text.split("\n"):
        if not (fence or line.strip()):
            found.append([])
            continue
        found[-1].append(line)
        if match := _FENCE.match(line):
            fence = "" if fence and match[1].startswith(fence) else fence or match[1]
    return ["\n".join(lines) for lines in found if lines]


def _divided(text: str) -> tuple[str, str, str]:
    """The text above cocoshard's, cocoshard's, and the text below.

    The closing comment has a mark for each paragraph that cocoshard wrote. Any other paragraph
    between the comments is the user's, and is moved out of the way of the next rewrite.
    """
    if not (begin := _BEGIN.search(text)):
        return text.strip("\n"), "", ""
    above = [text[: begin.start()].strip("\n")]
    if not (end := _END.search(text, begin.end())):
        return above[0], begin[0], text[begin.end() :].strip("\n")
    marks = set(end[1].split())
    own: list[str] = []
    below: list[str] = []
    for paragraph in paragraphs(text[begin.end() : end.start()]):
        if not marks or _mark(paragraph) in marks:
            own.append(paragraph)
        else:
            (below if own else above).append(paragraph)
    below.append(text[end.end() :].strip("\n"))
    ours = "\n\n".join([begin[0], *own, end[0]])
    return "\n\n".join(filter(None, above)), ours, "\n\n".join(filter(None, below))


def _mark(paragraph: str) -> str:
    """Blind to what an editor or a Markdown formatter changes."""
    return xxhash.xxh32_hexdigest(re.sub(r"[\s\\*_:-]", "", paragraph).encode())[:6]


def _blocks(header: str) -> dict[str, str]:
    whole = _load(header) or {}
    if not isinstance(whole, dict):
        raise ValueError("it is not a mapping")
    blocks, values = {}, {}
    try:
        for piece in _TOP_KEY.split(header):
            comments = _LAST_COMMENTS.search(piece)
            block = piece[: comments.start()] if comments else piece
            ((key, value),) = (_load(block) or {"": None}).items()
            if key != "":
                blocks[str(key)], values[key] = block, value
            if comments:
                blocks[comments[0].strip()] = comments[0]
        if values == whole and not header.lstrip().startswith("{"):
            return blocks
    except (ValueError, AttributeError, yaml.YAMLError):
        pass
    # Such as flow style, or an alias of another key's value: only the meaning can be kept.
    return {str(key): yaml_block(key, value) for key, value in whole.items()}


def _load(text: str) -> Any:
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Blocks are joined into one document, in which their anchors' names would clash."""

    def ignore_aliases(self, data: Any) -> bool:
        return True
