import ast
import dataclasses
import re
import runpy
import typing
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from tests.distributed.ranks import FSDP
from tests.support import ROOT, succeed

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CONFIGS = [treadle.TrainConfig, treadle.SupervisedConfig, treadle.GANConfig, treadle.OperatorConfig]
CONFIGS += [treadle.OnPolicyConfig]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def programs():
    """A page's blocks make one program, except that each recipe is a program of its own."""
    for page in PAGES:
        if page.name == "recipes.md":
            titles = re.findall(r"^## (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
            yield from zip(titles, blocks(page, "python"), strict=True)
        elif blocks(page, "python"):
            yield page.name, "\n".join(blocks(page, "python"))


def needs_ecosystem(script):
    return bool(re.search(r"^(import|from) (lightning|torchvision)", script, re.MULTILINE))


def run_twice(script, monkeypatch):
    """Each time starts with other random numbers, as a new process does."""
    monkeypatch.setattr("sys.argv", ["page.py"])
    Path("page.py").write_text(script)
    for seed in (101, 102):
        torch.manual_seed(seed)
        if "launch(" in script:
            succeed("page.py")
        else:
            runpy.run_path("page.py", run_name="__main__")


PROGRAMS = dict(programs())


@pytest.mark.parametrize("name", [k for k, text in PROGRAMS.items() if not needs_ecosystem(text)])
def test_program_runs_twice_in_one_folder(name, capsys, monkeypatch):
    if '"fsdp"' in PROGRAMS[name] and not FSDP:
        pytest.skip("needs a later torch")
    run_twice(PROGRAMS[name], monkeypatch)
    if name == "README.md":
        assert float(capsys.readouterr().out.split()[0]) > 0.95


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r"^\| `(.*?)` \|", page.split("## By message")[1].split("\n## ")[0], re.M)
    texts = [
        node.value
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert len(quoted) > 10
    assert not [words for words in quoted if not any(words in text for text in texts)]


def test_yaml_loads():
    for block in (block for page in PAGES for block in blocks(page, "yaml")):
        assert treadle.load_config(yaml.safe_load(block)) != treadle.TrainConfig()


def option_paths(cls, prefix=""):
    for name, hint in typing.get_type_hints(cls).items():
        section = next(
            (c for c in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(c)), None
        )
        if section is None:
            yield prefix + name
        else:
            named = ".<name>." if typing.get_origin(hint) is dict else "."
            yield from option_paths(section, prefix + name + named)


@pytest.mark.parametrize("cls", CONFIGS)
def test_every_option_is_documented_and_no_other(cls):
    text = (
        (ROOT / "docs/reference/config.md")
        .read_text()
        .split(f"\n## {cls.__name__}\n")[1]
        .split("\n## ")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    documented = {key for cell in cells for key in re.findall(r"`(.*?)`", cell)}
    own = {path for path in option_paths(cls) if path.split(".")[0] in cls.__annotations__}
    assert documented == own


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
