import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.image.fid import FrechetInceptionDistance

from treadle import ConfigError
from treadle.metrics import ConfusionMatrix, FrechetDistance, Gathered


def test_frechet_distance_equals_torchmetrics():
    features = nn.Sequential(nn.Flatten(), nn.Linear(12, 5))
    features.num_features = 5
    ours, theirs = FrechetDistance(features), FrechetInceptionDistance(features, normalize=True)
    for size in (30, 7, 20):
        for real, images in (
            (True, torch.rand(size, 3, 2, 2)),
            (False, torch.rand(size, 3, 2, 2) ** 3),
        ):
            ours.update(images, real=real)
            theirs.update(images, real=real)
    assert ours.compute() == pytest.approx(theirs.compute().item(), rel=1e-6)


def test_iou_equals_torchmetrics_and_ignores_the_label():
    scores, target = torch.randn(4, 3, 5, 5), torch.randint(3, (4, 5, 5))
    target[0] = 255
    (ours := ConfusionMatrix(3, ignore=255)).update(scores, target)
    expected = MulticlassJaccardIndex(3, average=None, ignore_index=255)(scores, target)
    found = ours.compute()
    torch.testing.assert_close(found["iou"].float(), expected)
    assert found["miou"].item() == pytest.approx(expected.mean().item())
    assert found["accuracy"].item() == pytest.approx(
        (scores.argmax(1) == target)[1:].double().mean().item()
    )


def test_clusters_are_matched_and_spare_ones_go_to_their_best_class():
    (matrix := ConfusionMatrix(2, clusters=3)).update(
        torch.tensor([2, 2, 0, 0, 1, 1, 1]), torch.tensor([0, 0, 1, 1, 1, 1, 0])
    )
    assert matrix.matrix().tolist() == [[2, 1], [0, 4]]


def test_labels_out_of_range_are_refused():
    (matrix := ConfusionMatrix(2)).update(torch.tensor([0, 1]), torch.tensor([0, 255]))
    with pytest.raises(ConfigError, match="ignore"):
        matrix.compute()


def test_gathered_gives_the_median_of_the_whole_set():
    gathered = Gathered()
    for values in ([1.0, 2, 3], [50.0], [60.0]):
        gathered.update(torch.tensor(values))
    assert gathered.compute() == 3
