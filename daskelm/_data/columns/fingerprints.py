"""The old place of names that are in `daskelm._data.scan.sample`."""

from daskelm._data.scan.sample import example_keys, fingerprints, hash_words

__all__ = ["example_keys", "fingerprints", "hash_words"]
