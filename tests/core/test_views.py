"""Views that share out a flat array."""

import numpy as np
import pytest

from pymlxc import core as mx
from pymlxc.core.views import consecutive_views


def test_each_view_has_the_next_elements():
    views = consecutive_views(mx.arange(40)[5:36], ((2, 3), (), (2, 1, 3, 4)))
    expected = np.arange(5, 11).reshape(2, 3), np.array(11), np.arange(12, 36).reshape(2, 1, 3, 4)
    assert [view.tolist() for view in views] == [each.tolist() for each in expected]
    assert all(view.is_row_contiguous() for view in views)


@pytest.mark.parametrize("shape", [(5,), (7,), (2, 3)])
def test_views_must_fit_exactly(shape):
    with pytest.raises(ValueError, match="views of 6 elements do not fit"):
        consecutive_views(mx.zeros(shape), ((2, 2), (2,)))
