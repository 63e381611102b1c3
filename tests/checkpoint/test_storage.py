"""Each form of storage behaves alike, and takes every name literally."""

import uuid

import pytest

from treadle.checkpoint.storage import locate


@pytest.fixture(params=["{tmp}", "file://{tmp}", "memory://{name}"])
def root(request, tmp_path):
    return locate(request.param.format(tmp=tmp_path, name=uuid.uuid4().hex))


def filled(root, *names):
    for name in names:
        if "://" not in str(root):
            (root / name).path.parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def test_what_is_put_can_be_listed_opened_and_got(root):
    filled(root, "run/a", "run/inner/b")
    file = root / "run" / "a"
    assert (root / "run").list().keys() == {"a", "inner"} and (root / "run").list()["a"] == 5
    assert [x.kind() for x in (file, file.parent, root / "no")] == ["file", "folder", None]
    assert (root / "no").list() == file.list() == {}
    with file.get() as path, file.open() as opened:
        assert path.read_bytes() == opened.read() == b"run/a"


def test_failed_write_leaves_the_file_as_it_was(root):
    def write(file):
        file.write(b"half")
        raise OSError

    filled(root, "a")
    with pytest.raises(OSError):
        (root / "a").put(write)
    assert (root / "a").read_bytes() == b"a" and list(root.list()) == ["a"]


def test_name_with_brackets_never_stands_for_another(root):
    filled(root, "run[1]/a", "run[1]/inner/b", "run1/a", "run1/inner/b")
    (root / "run[1]" / "inner").move_into(root / "run[1]" / "aside")
    assert (root / "run[1]/aside/inner/b").read_bytes() == b"run[1]/inner/b"
    (root / "run[1]").delete()
    assert list(root.list()) == ["run1"] and (root / "run1").list().keys() == {"a", "inner"}
