"""Names that are probably one level, spelled two ways. They are suggested, and never matched."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from distcal.notes import MOST_NAMED, some
from distcal.tables.levels import Key

_LIKENESS = 0.6
_MOST_COMPARED = 200  # on each side, where names differ in more than their style


def likely_pairs(in_table: Sequence[Key], in_totals: Sequence[Key]) -> str:
    """A sentence that pairs levels that only the table has with those that only the totals have."""
    spare: dict[tuple[str, ...], list[Key]] = defaultdict(list)
    for key in in_totals if in_table else ():
        spare[_words(key)].append(key)
    pairs, left = [], []
    for key in in_table if in_totals else ():
        if alike := spare.get(_words(key)):
            pairs.append((key, alike.pop()))
        else:
            left.append(key)

    # Ward 1 is very like Ward 2, so only names with the same numbers are compared.
    by_numbers: dict[tuple[str, ...], dict[str, Key]] = defaultdict(dict)
    for words, keys in spare.items():
        if keys and len(own := by_numbers[_numbers(words)]) < _MOST_COMPARED:
            own[" ".join(words)] = keys[0]
    for key in left[:_MOST_COMPARED] if len(pairs) < MOST_NAMED else ():
        text, own = " ".join(words := _words(key)), by_numbers[_numbers(words)]
        nearest = difflib.get_close_matches(text, own, 1, _LIKENESS)
        if nearest or (_numbers(words) and len(own) == 1):
            pairs.append((key, own.pop((nearest or list(own))[0])))
    named = some([f"{_shown(ours)} and {_shown(theirs)}" for ours, theirs in pairs])
    return f"Likely pairs, with the table's name first: {named}." if pairs else ""


def _words(key: Key) -> tuple[str, ...]:
    """Without letter case, accents, punctuation or leading zeros."""
    text = unicodedata.normalize("NFKD", " ".join(key)[:200]).casefold()
    bare = "".join(c for c in text if not unicodedata.combining(c))
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", bare))


def _numbers(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(str.isdigit, words))


def _shown(key: Key) -> str:
    return repr(", ".join(value[:60] for value in key))
