"""A dataset card as cocoshard's parts and the user's, so that rewriting one keeps the other."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from cocoshard.base.errors import DatasetError
from cocoshard.output import card_text
from cocoshard.output.manifest import Manifest

BEGIN = "<!-- cocoshard:begin (rewritten by each build; add your own text above or below) -->"
END = "<!-- cocoshard:end -->"
LOCAL_LOCATION = "path/to/this/dataset"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", re.DOTALL)
_OUR_TEXT = re.compile(r"<!-- cocoshard:begin.*?-->(?:.*?<!-- cocoshard:end -->)?", re.DOTALL)
_TOP_KEY = re.compile(r"""^(?=[^\s#-][^\n]*?:(?:\s|$))""", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    # The YAML's text by top-level key, so that the user's comments and spelling stay.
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
            if not isinstance(_load(header) or {}, dict):
                raise ValueError("it is not a mapping")
        except (ValueError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise DatasetError(
                f"The YAML or text of {location} cannot be read ({reason}). Mend it."
            ) from None
        blocks = {
            "" if block.lstrip().startswith("#") else block.partition(":")[0].strip("'\" "): block
            for block in _TOP_KEY.split(header)
            if block.strip()
        }
        ours = _OUR_TEXT.search(text)
        if ours is None:
            return cls(blocks, text.strip("\n"))
        return cls(
            blocks, text[: ours.start()].strip("\n"), ours[0], text[ours.end() :].strip("\n")
        )

    def describing(self, manifest: Manifest, location: str = LOCAL_LOCATION) -> "Card":
        blocks = dict(self.blocks)
        for key, value in card_text.suggested_yaml(manifest).items() if not self.ours else ():
            blocks.setdefault(key, _dump(key, value))
        for key, entry in card_text.managed_yaml(manifest).items():
            others = self._other_configs(key)
            if key == "dataset_info" and not others:
                blocks[key] = _dump(key, entry)
            else:
                blocks[key] = _dump(key, [{"config_name": "default", **entry}, *others])
        ours = f"{BEGIN}\n\n{card_text.body(manifest, location)}\n\n{END}"
        return replace(self, blocks=blocks, ours=ours)

    def _other_configs(self, key: str) -> list[Any]:
        entries = (_load(self.blocks.get(key, "")) or {}).get(key)
        if not isinstance(entries, list):
            return []
        return [
            e
            for e in entries
            if isinstance(e, dict) and e.get("config_name", "default") != "default"
        ]

    def render(self) -> bytes:
        text = "\n\n".join(filter(None, (self.above, self.ours, self.below)))
        return f"---\n{''.join(self.blocks.values())}---\n\n{text}\n".encode()


def is_ours(data: bytes) -> bool:
    return b"<!-- cocoshard:begin" in data


def _load(text: str) -> Any:
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _dump(key: str, value: Any) -> str:
    # ASCII with escapes: PyYAML does not read back every character that it writes unescaped.
    dumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return str(yaml.dump({key: value}, Dumper=dumper, sort_keys=False, width=1 << 20))
