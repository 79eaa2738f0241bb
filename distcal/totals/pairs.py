"""Names that are probably one level, spelled two ways. They are suggested, and never matched."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from distcal.notes import MOST_NAMED, some
from distcal.tables.levels import Key

Words = tuple[str, ...]

_LIKE = 0.6
_MOST_COMPARED = 100  # on each side, where names differ in more than their style


def likely_pairs(in_table: Sequence[Key], in_totals: Sequence[Key]) -> str:
    """A sentence that pairs levels that only the table has with those that only the totals have."""
    if not (in_table and in_totals):
        return ""
    spare: dict[Words, list[Key]] = defaultdict(list)
    for key in in_totals:
        spare[_words(key)].append(key)
    pairs, left = [], []
    for key in in_table:
        if alike := spare.get(_words(key)):
            pairs.append((key, alike.pop()))
        else:
            left.append(key)

    # Ward 1 is very like Ward 2, so only names with the same numbers are compared.
    by_numbers: dict[Words, list[Key]] = defaultdict(list)
    for words, keys in spare.items():
        by_numbers[_numbers(words)] += keys
    for key in left[:_MOST_COMPARED] if len(pairs) < MOST_NAMED else ():
        rivals = by_numbers[_numbers(_words(key))]
        scores = [_likeness(key, other) for other in rivals[:_MOST_COMPARED]]
        if max(scores, default=0) >= _LIKE:
            pairs.append((key, rivals.pop(scores.index(max(scores)))))
    named = some([f"{_shown(ours)} and {_shown(theirs)}" for ours, theirs in pairs])
    return f"Likely pairs, with the table's name first: {named}." if pairs else ""


def _likeness(ours: Key, theirs: Key) -> float:
    """From 0 to 1, of the columns that differ. To have the same number is enough."""
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    one, other = map(_words, zip(*differing, strict=True)) if differing else ((), ())
    ratio = difflib.SequenceMatcher(None, " ".join(one), " ".join(other)).ratio()
    return max(ratio, _LIKE if _numbers(one) else 0)


def _words(key: Key) -> Words:
    """Without letter case, accents, punctuation or leading zeros."""
    text = unicodedata.normalize("NFKD", " ".join(key)[:200]).casefold()
    bare = "".join(c for c in text if not unicodedata.combining(c))
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", bare))


def _numbers(words: Words) -> Words:
    return tuple(filter(str.isdigit, words))


def _shown(key: Key) -> str:
    return repr(", ".join(value[:60] for value in key))
