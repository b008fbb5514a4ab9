"""Cutting free text into words, and turning it into sparse TF-IDF features.

A *word* is what lies between two separators, in lower case. Scripts that are written without spaces
have no such words, so there each character and each two in a row count as one. A *pair* is two
words in a row. These rules are kept so simple that an ONNX graph can follow them exactly.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from daskelm._data.text.cells import MISSING_SPELLINGS, is_in, matches
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Floats, Ints

MAX_TEXT_BYTES = 2**20  # of one cell
_ASCII_SEPARATORS = ' \t\n\r\v\f.,;:!?()[]{}<>"/\\|*#&+=_~-'
# These are spaces, quotes, dashes and stops of European, Arabic, Indic and East Asian scripts.
_OTHER_SEPARATORS = (
    "\u00a0\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2013\u2014\u201c\u201d\u201e\u2026"
    "\u3000\u3001\u3002\uff01\uff08\uff09\uff0c\uff1a\uff1f"
)
SEPARATORS = _ASCII_SEPARATORS + _OTHER_SEPARATORS
_AS_SPACES = bytes.maketrans(_ASCII_SEPARATORS.encode(), b" " * len(_ASCII_SEPARATORS))
# These are Thai, Lao, Burmese, Khmer, Japanese and Chinese.
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_MAX_UNSPACED_WORDS = 8000  # An ONNX graph needs an operator for each.
MIN_ROWS = 2  # A word from a single row teaches nothing, and might be a person's name.
MIN_PROSE_BYTES = 50  # Texts of this length are sentences, and not names.
_MIN_SHARE_OF_PHRASES = 0.3
_BATCH_BYTES = 2**20  # Cutting text into words takes tens of times its size.


def words_of(texts: pa.Array) -> tuple[pa.Array, Ints, int]:
    """Return all words, the position of each one's text, and how many of them can form pairs.

    Those come first, in the order of the texts. The words of unspaced scripts follow them.
    """
    texts = pc.utf8_lower(texts)
    # A whole text such as "None" is a missing value, as it is when CSV is read.
    texts = pc.if_else(is_in(texts, MISSING_SPELLINGS), "", texts)
    is_ascii = np.asarray(pc.string_is_ascii(texts)).all()
    if not is_ascii:
        texts = pc.replace_substring_regex(texts, f"[{_OTHER_SEPARATORS}]", " ")
    packed = Texts.of(texts)
    spaced = np.frombuffer(packed.data.tobytes().translate(_AS_SPACES), np.uint8)
    lists = pc.ascii_split_whitespace(Texts(spaced, packed.offsets).array)
    is_word = pc.not_equal(lists.flatten(), "")
    words = lists.flatten().filter(is_word)
    rows = np.asarray(pc.list_parent_indices(lists).filter(is_word), np.int64)
    if is_ascii:
        return words, rows, len(words)
    has_unspaced = np.flatnonzero(matches(words, UNSPACED))
    pieces = [
        re.findall(UNSPACED, word) + re.findall(f"(?=({UNSPACED}{UNSPACED}))", word)
        for word in words.take(has_unspaced).to_pylist()
    ]
    piece_rows = rows[has_unspaced].repeat(list(map(len, pieces)))
    flat = as_arrow([piece for of_word in pieces for piece in of_word])
    return pa.concat_arrays([words, flat]), np.r_[rows, piece_rows], len(words)


def has_several_words(texts: pa.Array) -> Bools:
    return matches(texts, f" |{UNSPACED}{{2}}")


def are_phrases(texts: pa.Array) -> bool:
    """Return whether these distinct texts are names, titles or prose, and not codes."""
    return bool(has_several_words(texts).sum() > _MIN_SHARE_OF_PHRASES * len(texts))


def _batches(texts: pa.Array) -> list[pa.Array]:
    """Return consecutive slices of bounded size."""
    sizes = np.asarray(pc.binary_length(texts))
    starts = np.flatnonzero(np.diff(sizes.cumsum() // _BATCH_BYTES, prepend=-1))
    return [
        pa.concat_arrays([texts[start:stop]]) for start, stop in pairwise([*starts, len(texts)])
    ]


def require_short(texts: pa.Array, name: str) -> None:
    """Refuse a column with a cell beyond the limit."""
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
    pairs : sorted array of shape (n_pairs,)
        Each is its first word's position times the number of words, plus its second word's.
    idf : array of shape (n_features,)
        Each feature's inverse document frequency.
    """

    words: Texts
    pairs: Ints
    idf: Floats

    @classmethod
    def of(cls, texts: pa.Array, max_features: int) -> "Vocabulary":
        """Keep the commonest words, and then the commonest pairs, that enough texts have."""
        batches = _batches(texts)
        counted = (
            pa.concat_tables(map(_count_words, batches))
            .group_by("word")
            .aggregate([("rows", "sum")])
        )
        counted = counted.sort_by([("rows_sum", "descending"), ("word", "ascending")])
        words, counts = counted["word"].combine_chunks(), counted["rows_sum"].to_numpy()
        is_piece = matches(words, f"^{UNSPACED}{{1,2}}$")
        is_kept = np.where(
            is_piece, is_piece.cumsum() <= _MAX_UNSPACED_WORDS, ~matches(words, UNSPACED)
        )
        kept = np.flatnonzero(is_kept & (counts >= MIN_ROWS))[: max_features // 2]
        known = Texts.of(words.take(kept).sort())

        keys = []
        for batch in batches:
            _, _, pair_rows, pair_keys = _look_up(known, batch)
            keys.append(pd.unique(pair_keys * len(batch) + pair_rows) // len(batch))
        pairs, counts = np.unique(np.concatenate(keys), return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[
            : min(np.sum(counts >= MIN_ROWS), max_features - len(kept))
        ]
        pairs = np.sort(pairs[commonest])
        unweighted = cls(known, pairs, np.ones(len(known) + len(pairs)))
        counts = np.bincount(unweighted.features(texts).indices, minlength=len(unweighted))
        return cls(known, pairs, np.log((1 + len(texts)) / (1 + counts)) + 1)

    def __len__(self) -> int:
        return len(self.idf)

    def features(self, texts: pa.Array) -> sp.csr_array:
        """Return a row of unit length for each text, with the `idf` of each feature that it has."""
        return sp.vstack(list(self.feature_batches(texts)), format="csr")

    def feature_batches(self, texts: pa.Array) -> Iterator[sp.csr_array]:
        """Yield `features` for consecutive slices of the texts."""
        pair_index = pd.Index(self.pairs)
        for batch in _batches(texts):
            rows, columns, pair_rows, pair_keys = _look_up(self.words, batch)
            places = pair_index.get_indexer(pair_keys)
            rows = np.r_[rows, pair_rows[places >= 0]].astype(np.int32)
            columns = np.r_[columns, len(self.words) + places[places >= 0]].astype(np.int32)
            shape = len(batch), len(self)
            matrix = sp.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
            values, row_of_value = (
                self.idf[matrix.indices],
                np.arange(len(batch)).repeat(np.diff(matrix.indptr)),
            )
            values /= np.sqrt(np.bincount(row_of_value, values**2))[row_of_value]
            yield sp.csr_array((values, matrix.indices, matrix.indptr), shape=shape)

    def text_of(self, feature: int) -> str:
        if feature < len(self.words):
            return self.words[feature]
        first, second = divmod(int(self.pairs[feature - len(self.words)]), len(self.words))
        return f"{self.words[first]} {self.words[second]}"


def _count_words(texts: pa.Array) -> pa.Table:
    """Return each word with the number of the texts that have it."""
    words, rows, _ = words_of(texts)
    encoded = words.dictionary_encode()
    occurrences = pd.unique(np.asarray(encoded.indices, np.int64) * len(texts) + rows)
    return pa.table({"word": encoded.dictionary, "rows": np.bincount(occurrences // len(texts))})


def _look_up(known: Texts, texts: pa.Array) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the known words' texts and positions, and then their pairs' texts and keys."""
    words, rows, n_paired = words_of(texts)
    encoded = words.dictionary_encode()
    positions = known.find(Texts.of(encoded.dictionary)).astype(np.int64)[
        np.asarray(encoded.indices)
    ]
    firsts, seconds = positions[:n_paired][:-1], positions[1:n_paired]
    pair_rows = rows[:n_paired][:-1]
    is_pair = (firsts >= 0) & (seconds >= 0) & (pair_rows == rows[1:n_paired])
    keys = firsts[is_pair] * len(known) + seconds[is_pair]
    return rows[positions >= 0], positions[positions >= 0], pair_rows[is_pair], keys
