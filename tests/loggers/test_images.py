import io

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from treadle.loggers.images import grid, png
from treadle.trainers.field_pictures import Sketch

BLUE, WHITE, RED = [26, 64, 178], [255, 255, 255], [191, 26, 26]


@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 5, 3)])
def test_png_decodes_to_the_same_pixels(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    assert np.array_equal((imread(io.BytesIO(png(pixels))) * 255).round(), pixels)


def test_grid_fills_rows_and_leaves_grey_between():
    cells = torch.tensor([0, 51, 255], dtype=torch.uint8).view(3, 1, 1, 1)
    expected = np.full((4, 4, 3), 128)
    expected[0, 0], expected[0, 3], expected[3, 0] = 0, 51, 255
    assert np.array_equal(grid(cells, 2, None), expected)
    assert np.array_equal(grid(cells / 255, 2, None), expected)
    assert np.array_equal(grid(cells.int() - 255, 2, (-255, 0)), expected)


def corners(panel):
    return [panel[:, row, column].tolist() for row in (0, -1) for column in (0, -1)]


def test_truth_and_prediction_share_a_scale_and_a_masked_value_is_white():
    truth = torch.tensor([[[[2.0, 4.0], [3.0, torch.nan]]]])
    guess = torch.tensor([[[[3.0, 3.0], [torch.inf, 2.0]]]])
    given = torch.tensor([[[[True, False], [False, False]]]])
    assert list(map(corners, Sketch(given, truth, guess).panels)) == [
        [RED, BLUE, BLUE, BLUE],
        [BLUE, RED, WHITE, WHITE],
        [WHITE, WHITE, RED, BLUE],
        [RED, BLUE, RED, WHITE],
    ]


def test_rising_field_is_drawn_as_a_rising_line():
    line = torch.linspace(0, 1, 5).view(1, 1, 5)
    _, truth, _, error = Sketch(None, line, line).panels
    heights = (truth[0] < 255).argmax(0)
    assert heights[0] > 110 and heights[-1] < 10 and (np.diff(heights) <= 0).all()
    assert set((error[0] < 255).nonzero()[0]) == {63, 64}
