"""The checks and the pickles of `Recovery`."""

import math
import pickle
from pathlib import Path

import pytest

from clipcore import Recovery


@pytest.mark.parametrize(
    "setting",
    [
        *({"every": value} for value in (0, 2.5, "often", True, None)),
        *({"rate_cut": value} for value in (0, 1.5, math.nan, "0.3")),
        *({"max_rollbacks": value} for value in (0, -1, 1.5, None)),
        *({"folder": value} for value in (3, "", True)),
    ],
    ids=str,
)
def test_an_invalid_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        Recovery(**setting)


def test_settings_pickle_by_their_public_name():
    settings = Recovery(every=7, folder=Path("a"), rate_cut=1)
    assert pickle.loads(pickled := pickle.dumps(settings)) == settings
    assert b"_guard" not in pickled
