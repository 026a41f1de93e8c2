from math import inf, nan

import numpy as np
import pytest

from steadytrain.loggers.curves import Curve
from steadytrain.recorder.diagnosis import layer_of_spike

CALM, WILD = [1, 1, 500, 9], [1, 1, 500, 11]  # An earlier spike does not raise what is usual.


@pytest.mark.parametrize(
    ("peaks", "gradients", "layer"),
    [
        ((CALM, WILD, [1, 1, 1, nan]), (WILD, WILD, WILD), "y"),
        ((CALM, CALM, CALM), (WILD, [1, 1, 1, inf], CALM), "y"),
        (([inf] * 4, [0, 0, 0, 1], CALM), (CALM, CALM, CALM), None),  # a mask, and a layer that starts at 0
    ],
)
def test_the_first_wild_output_is_named_or_else_the_last_wild_gradient(peaks, gradients, layer):
    curves = {
        f"layers/{statistic}/{name}_step": Curve(np.arange(1, 6), np.array([*values, 1.0]))
        for statistic, rows in (("gradient", gradients), ("peak", peaks))
        for name, values in zip("zyx", rows, strict=True)
    }
    assert layer_of_spike(curves, 4) == layer
    assert layer_of_spike(curves, 6) is None
