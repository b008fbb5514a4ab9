"""The cache of compiled kernels, in the states that images, power cuts and races leave it in."""

import runpy
import tempfile

import numba
import pytest


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Defines a kernel as a new process would, and says how many signatures were not cached."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (source := tmp_path / "own.py").write_text(
        "from daskelm._math.kernels.compiling import REALS, kernel\n"
        "@kernel(*((T,) for T in REALS))\n"
        "def third(a): return a / type(a)(3)\n"
    )

    def define():
        third = runpy.run_path(str(source), run_name=__name__)["third"]
        assert third(1.0) == 1 / 3
        return sum(third.stats.cache_misses.values())

    assert define() == 2
    return define


def flipped(content):
    place = len(content) // 4
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*.nbc", lambda _: b""), ("*.nbc", flipped), ("*.nbi", lambda content: content[:40])],
)
def test_a_damaged_file_is_replaced(pattern, damage, compilations, tmp_path):
    for path in tmp_path.rglob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert [compilations(), compilations()] == [2, 0]


def test_code_that_was_saved_under_another_key_is_not_run(compilations, tmp_path):
    first, second = sorted(tmp_path.rglob("*.nbc"))
    first.write_bytes(second.read_bytes())
    assert [compilations(), compilations()] == [1, 0]


def test_a_read_only_folder_is_read(compilations, monkeypatch):
    def refuse(**_):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # numba's probe; root ignores modes
    assert compilations() == 0
