"""What a release stored opens in this version, and behaves as it did."""

import json

import numpy as np
import pytest

from daskelm import load
from tests.files.formats.examples import FOLDER, behaviour, examples

EXPECTED = json.loads((FOLDER / "1-expected.json").read_text())


def assert_behaves(name, stages):
    _, inputs, targets = examples()[name]
    found = behaviour(load(FOLDER / f"1-{name}.elm"), inputs, targets)
    tolerance = 1e-3 if name == "rbf" else 1e-6  # float32
    for stage in stages & EXPECTED[name].keys():
        for method, values in EXPECTED[name][stage].items():
            np.testing.assert_allclose(found[stage][method], values, atol=tolerance, err_msg=stage)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_format_1_model_predicts_merges_and_updates_as_it_did(name):
    assert_behaves(name, {"as saved", "refitted", "merged", "updated"})
