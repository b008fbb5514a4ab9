"""Importing leaves the garbage collector as the program had set it."""

import gc

import pytest

from daskelm._importing import collector_paused


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_and_frozen_objects_are_left_as_they_were(enabled):
    gc.freeze()
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), collector_paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == enabled and gc.get_freeze_count()
    finally:
        gc.enable()
