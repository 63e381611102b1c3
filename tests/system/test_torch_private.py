"""Torch's private names stay in one file, where a new version of torch is met."""

import ast
import re

from tests.support import ROOT

SOURCE = ROOT / "src/treadle"


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
            text = ast.unparse(node).split(" as ")[0]
            if re.match(r"(from |import )?(torch|nn|dist)\b", text):
                yield from re.findall(r"\.(_[a-zA-Z]\w*)", text.partition("(")[0])


def test_no_other_file_names_a_private_part_of_torch():
    users = {path.name for path in SOURCE.rglob("*.py") if any(private_names(path))}
    assert users == {"torch_private.py"}
