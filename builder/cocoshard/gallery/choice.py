"""Which rows to show. The same data always gives the same choice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import TypeVar

from cocoshard.gallery.scan import Candidate, ImageKey

T = TypeVar("T")


def choose(
    candidates: Sequence[Candidate], doubtful: Iterable[ImageKey], limit: int
) -> list[Candidate]:
    """Up to half are doubtful, some add a missing class, and the rest are spread."""
    by_key = {candidate.key: candidate for candidate in candidates}
    flagged = (by_key[key] for key in doubtful if key in by_key)
    chosen = dict.fromkeys(islice(flagged, -(-limit // 2)))
    by_split = defaultdict(list)
    for candidate in candidates:
        by_split[candidate.split].append(candidate)
    fair = list(in_turns(map(spread, by_split.values())))
    labels = {label for candidate in chosen for label in candidate.labels}
    for candidate in fair:
        if len(chosen) < limit * 3 // 4 and not candidate.labels <= labels:
            chosen[candidate] = None
            labels |= candidate.labels
    rest = (candidate for candidate in fair if candidate not in chosen)
    wanted = {*chosen, *islice(rest, limit - len(chosen))}
    return [candidate for candidate in candidates if candidate in wanted]


def spread(items: Sequence[T]) -> Iterator[T]:
    """All the items, in an order whose every beginning covers the whole evenly."""
    bits = (len(items) - 1).bit_length()
    places = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))
    return (items[place] for place in places if place < len(items))


def in_turns(iterables: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for item in chain.from_iterable(zip_longest(*iterables)) if item is not None)
