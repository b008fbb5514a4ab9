"""Cutting free text into words, and turning it into sparse TF-IDF features.

A *word* is what lies between two separators, in lower case. Scripts that are written without spaces
(*unspaced* scripts) have no such words, so there each character counts as a word, and so do any two
adjacent characters. A *pair* is two adjacent words. A *feature* is a word or a pair that a
`Vocabulary` keeps, and a *row* is the position of a text. These rules are kept so simple that a
model that is exported as an ONNX graph can follow them exactly.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from daskelm._data.text.cells import MISSING_SPELLINGS, is_in, matches
from daskelm._data.text.packed import Texts
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Floats, Ints

MAX_TEXT_BYTES = 2**20  # This limits the text of one row.
SEPARATORS = (
    ' \t\n\r\v\f.,;:!?()[]{}<>"/\\|*#&+=_~-'
    "'\u2018\u2019"  # An apostrophe may be typed in any of these ways.
    # These are spaces, quotes, dashes and stops of European, Arabic, Indic and East Asian scripts.
    "\u00a0\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2013\u2014\u201c\u201d\u201e\u2026"
    "\u3000\u3001\u3002\uff01\uff08\uff09\uff0c\uff1a\uff1f"
)
# These are Thai, Lao, Burmese, Khmer, Japanese and Chinese.
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_MAX_UNSPACED_WORDS = 8000  # An ONNX graph needs an operator for each.
MIN_ROWS = 2  # A word from a single row teaches nothing, and might be a person's name.
_PAIR_WEIGHT = 0.5  # Pairs are many and rare, and at full weight would drown the words.
MIN_PROSE_BYTES = 50  # A text of at least so many bytes counts as a sentence, and not as a name.
_MIN_SHARE_OF_PHRASES = 0.3  # A *phrase* is a text of several words.
_BATCH_BYTES = 2**20  # Cutting text into words takes tens of times its size in memory.

# Both arrays have an entry for each occurrence of a word or a pair: a *key* that identifies it, and
# the row in which it occurs.
_Occurrences = tuple[pa.Array | Ints, Ints]


def _cut_into_words(texts: pa.Array) -> tuple[pa.Array, Ints, int]:
    """Return all words, the row of each, and how many of them can form pairs.

    The words that can form pairs are those between separators. They come first, in the order of the
    texts, and include an empty word wherever a text begins or ends with a separator. The words of
    unspaced scripts follow them.
    """
    texts = pc.utf8_lower(texts)
    # A whole text such as "None" is a missing value, as it is when CSV is read.
    texts = pc.if_else(is_in(texts, MISSING_SPELLINGS), "", texts)
    # Most separators are spaces, at which Arrow splits several times as fast as at a pattern.
    other_separators = f"[{re.escape(SEPARATORS.replace(' ', ''))}]"
    spaced = pc.ascii_split_whitespace(pc.replace_substring_regex(texts, other_separators, " "))
    unspaced_rows = np.flatnonzero(matches(texts, UNSPACED))
    unspaced = pa.array(map(_unspaced_words, texts.take(unspaced_rows).to_pylist()), spaced.type)
    words = pa.concat_arrays([spaced.flatten(), unspaced.flatten()])
    rows = np.r_[pc.list_parent_indices(spaced), unspaced_rows[pc.list_parent_indices(unspaced)]]
    return words, rows, len(spaced.flatten())


def _unspaced_words(text: str) -> list[str]:
    """Return each character of an unspaced script, and each two adjacent ones."""
    return re.findall(UNSPACED, text) + re.findall(f"(?=({UNSPACED}{UNSPACED}))", text)


def has_several_words(texts: pa.Array) -> Bools:
    """Return which texts have a space, a list such as "a,b,c", or a run of an unspaced script."""
    return matches(texts, rf" |[,;|]\pL[^,;|]*[,;|]\pL|{UNSPACED}{{2}}")


def are_phrases(texts: pa.Array) -> bool:
    """Return whether these distinct texts are names, titles or prose, and not identifiers."""
    return bool(has_several_words(texts).sum() > _MIN_SHARE_OF_PHRASES * len(texts))


def _batches(texts: pa.Array) -> list[pa.Array]:
    """Return consecutive slices of bounded size."""
    sizes = np.asarray(pc.binary_length(texts))
    starts = np.flatnonzero(np.diff(sizes.cumsum() // _BATCH_BYTES, prepend=-1))
    return [texts[start:stop] for start, stop in pairwise([*starts, len(texts)])]


def require_short(texts: pa.Array, name: str) -> None:
    """Raise a `UserError` if a text in the column ``name`` is longer than `MAX_TEXT_BYTES`."""
    if (longest := pc.max(pc.binary_length(texts)).as_py() or 0) > MAX_TEXT_BYTES:
        raise UserError(
            f"Column {name!r} has a cell of {longest:,} bytes. The limit is {MAX_TEXT_BYTES:,}.",
            "Shorten it, or leave the column out.",
        )


@dataclass(frozen=True)
class Vocabulary:
    """The words and pairs that are features, with the words first.

    Attributes
    ----------
    words
        The words, in sorted order.
    pairs : sorted array of shape (n_pairs,)
        Each pair's *key*: its first word's position times the number of words, plus its second's.
    idf : array of shape (n_features,)
        Each feature's inverse document frequency, which for a pair is multiplied by `_PAIR_WEIGHT`.
    """

    words: Texts
    pairs: Ints
    idf: Floats

    @classmethod
    def of(cls, texts: pa.Array, max_features: int) -> "Vocabulary":
        """Keep the commonest words, and then the commonest pairs, that enough texts have."""
        batches = _batches(texts)
        words = _count_rows((keys, rows) for keys, rows, _ in map(_cut_into_words, batches))
        # A longer run of an unspaced script is no word, and neither is the empty text.
        is_spaced = ~matches(words["key"], f"^$|{UNSPACED}")
        is_unspaced = matches(words["key"], f"^{UNSPACED}{{1,2}}$")
        is_within_limit = is_unspaced.cumsum() <= _MAX_UNSPACED_WORDS
        words = words.filter(is_spaced | (is_unspaced & is_within_limit))
        words = words[: max_features // 2].sort_by("key")
        known = Texts.of(words["key"].combine_chunks())

        pairs = _count_rows(_look_up(known, batch)[1] for batch in batches)
        pairs = pairs[: max_features - len(known)].sort_by("key")
        counts = np.append(words["count"], pairs["count"])
        idf = np.log((1 + len(texts)) / (1 + counts)) + 1
        idf[len(known) :] *= _PAIR_WEIGHT
        return cls(known, np.array(pairs["key"]), idf)

    @property
    def frequencies(self) -> Floats:
        """About the share of the texts that have each feature."""
        is_pair = np.arange(len(self)) >= len(self.words)
        return np.exp(1 - self.idf / np.where(is_pair, _PAIR_WEIGHT, 1))

    def __len__(self) -> int:
        return len(self.idf)

    def features(self, texts: pa.Array) -> sp.csr_array:
        """Return a row of unit length for each text, with the `idf` of each feature that it has."""
        pair_index = pd.Index(self.pairs)
        batches = [self._occurrences(batch, pair_index) for batch in _batches(texts)]
        matrix = sp.vstack(batches, format="csr")
        matrix.data = self.idf[matrix.indices]
        lengths = np.sqrt(matrix.power(2).sum(axis=1))
        matrix.data /= lengths.repeat(np.diff(matrix.indptr))
        return matrix

    def _occurrences(self, texts: pa.Array, pair_index: pd.Index) -> sp.csr_array:
        """Return whether each text has each feature, with shape (n_texts, n_features)."""
        (words, word_rows), (pair_keys, pair_rows) = _look_up(self.words, texts)
        pairs = pair_index.get_indexer(pair_keys)
        is_kept = pairs >= 0
        rows = np.concatenate([word_rows, pair_rows[is_kept]], dtype=np.int32)
        features = np.concatenate([words, len(self.words) + pairs[is_kept]], dtype=np.int32)
        return sp.csr_array((np.ones_like(rows, bool), (rows, features)), (len(texts), len(self)))

    def feature_names(self) -> list[str]:
        """Return the text of each feature. A pair has a space between its words."""
        words = list(self.words)
        pairs = (divmod(key, len(words)) for key in self.pairs.tolist())
        return words + [f"{words[first]} {words[second]}" for first, second in pairs]


def _count_rows(batches: Iterable[_Occurrences]) -> pa.Table:
    """Return a table of each "key" that enough rows have and its row "count", commonest first."""
    by_batch = [
        pa.table({"key": keys, "row": rows}).group_by("key").aggregate([("row", "count_distinct")])
        for keys, rows in batches
    ]
    totals = pa.concat_tables(by_batch).group_by("key").aggregate([("row_count_distinct", "sum")])
    totals = totals.rename_columns({"row_count_distinct_sum": "count"})
    common = totals.filter(pc.field("count") >= MIN_ROWS)
    return common.sort_by([("count", "descending"), ("key", "ascending")])


def _look_up(known: Texts, texts: pa.Array) -> tuple[_Occurrences, _Occurrences]:
    """Return the occurrences of the known words, and those of pairs of known words.

    A word's key is its position in ``known``. A pair's key is as in `Vocabulary.pairs`.
    """
    words, rows, n_paired = _cut_into_words(texts)
    positions = known.find(Texts.of(words)).astype(np.int64)
    is_known = positions >= 0
    firsts = np.flatnonzero(is_known[:-1] & is_known[1:] & (np.diff(rows) == 0))
    firsts = firsts[firsts + 1 < n_paired]
    pair_keys = positions[firsts] * len(known) + positions[firsts + 1]
    return (positions[is_known], rows[is_known]), (pair_keys, rows[firsts])
