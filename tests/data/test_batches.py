import collections
import dataclasses
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from treadle import ConfigError
from treadle.data import batches, slices
from treadle.data.transfer import Transfer

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    names: list


class MovesInPlace:
    def __init__(self):
        self.store = {"x": torch.ones(2)}

    def to(self, device):
        self.store["x"] = self.store["x"].to(device)
        return self


def test_batches_move_with_their_types_and_are_not_mutated():
    x = torch.ones(2)
    batch = collections.defaultdict(
        list, pair=Pair(x, [x]), frozen=Frozen(x, ["a", "b"]), own=MovesInPlace(), text="t"
    )
    batch.update(
        view=types.MappingProxyType({"x": x}),
        user=collections.UserDict(x=x),
        packed=pack_sequence([x]),
    )
    moved = Transfer(torch.device("meta"))(batch)
    assert [type(v) for v in moved.values()] == [type(v) for v in batch.values()] and type(
        moved
    ) is type(batch)

    def tensors(b):
        return [
            b["pair"].x,
            b["pair"].y[0],
            b["frozen"].x,
            b["own"].store["x"],
            b["view"]["x"],
            b["user"]["x"],
            b["packed"].data,
        ]

    assert all(t.is_meta for t in tensors(moved)) and all(t.is_cpu for t in tensors(batch))
    assert moved["frozen"].names == ["a", "b"] and moved["text"] == "t"


def split(batch, most, layout=None):
    return slices.split_evenly(
        batch, most, batches.sample_count(batch), {} if layout is None else layout
    )


def test_slices_take_rows_and_share_the_rest():
    batch = {"rows": Frozen(torch.arange(5), list("abcde")), "grid": torch.ones(1, 7), "step": 3}
    first, second = split(batch, 3)
    assert second["rows"].x.tolist() == [3, 4] and second["rows"].names == ["d", "e"]
    assert first["grid"] is batch["grid"] and first["step"] == 3


@given(st.integers(1, 70), st.integers(1, 70))
def test_slices_are_as_few_and_as_even_as_can_be(samples, most):
    parts = split(torch.arange(samples), most)
    sizes = list(map(len, parts))
    assert torch.equal(torch.cat(parts), torch.arange(samples))
    assert len(parts) == -(-samples // most) and max(sizes) <= min(most, min(sizes) + 1)


def test_tensors_that_disagree_are_neither_counted_nor_sliced():
    graph = {"nodes": torch.ones(9, 3), "edges": torch.ones(2, 20)}
    assert batches.sample_count(graph) is None
    with pytest.raises(ConfigError, match=r"micro_batch cannot slice.*\(9, 3\)"):
        split(graph, 2)


@pytest.mark.parametrize(
    "listed",
    [
        [[0], [1, 4, 5], []],
        [[0], [1], [2]],
        ([0, 1, 2], None, [3]),
        [{"id": 1}, {"id": 2}, {"id": 3}],
        [{"boxes": torch.ones(3, 4)} for _ in range(3)],
        [None, "b", None],
        ["a", ["b", "c"], {"d": 1}],
        [torch.ones(3, 4), torch.tensor([]), torch.ones(2, 4)],
        list(torch.arange(3)),
    ],
)
def test_list_with_an_entry_for_each_sample_is_sliced(listed):
    parts = slices.split_evenly({"x": torch.ones(3), "listed": listed}, 2, 3, {})
    assert [part["listed"] for part in parts] == [listed[:2], listed[2:]]


def test_lists_of_the_default_collation_are_fields():
    samples = [{"views": [n, -n], "captions": [f"a{n}", f"b{n}"]} for n in (1, 2)]
    parts = slices.split_evenly(default_collate(samples), 1, 2, None)
    assert parts == [default_collate([sample]) for sample in samples]


@pytest.mark.parametrize(
    "listed", [[[0, 1], [2, 3]], (["a", "b"], None), ["a", ["b", "c"]], list(torch.ones(2, 2))]
)
def test_list_that_could_be_samples_or_fields_is_refused(listed):
    with pytest.raises(ConfigError, match="cannot tell whether a list of 2"):
        split({"x": torch.ones(2), "listed": listed}, 1)


def test_earlier_batch_settles_what_such_a_list_is():
    def images(count):
        return tuple(torch.ones(count, 3, 4, 4)), tuple({"id": n} for n in range(count))

    slices.split_evenly(images(4), 1, 4, layout := {})
    parts = slices.split_evenly(images(3), 1, 3, layout)
    assert [(len(pictures), pictures[0].shape) for pictures, _ in parts] == [(1, (3, 4, 4))] * 3


def test_list_that_an_earlier_batch_has_shown_to_be_shared_is_not_sliced():
    names, layout = ["cat", "dog", "owl"], {}
    for count in (5, 3):
        parts = slices.split_evenly({"x": torch.ones(count), "classes": names}, 2, count, layout)
        assert all(part["classes"] == names for part in parts)
