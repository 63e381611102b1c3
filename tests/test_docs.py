import dataclasses
import re
import runpy
import typing
from pathlib import Path

import pytest
import yaml

import treadle
from tests.distributed.ranks import FSDP
from tests.support import ROOT, succeed

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CONFIGS = [treadle.TrainConfig, treadle.SupervisedConfig, treadle.GANConfig, treadle.OperatorConfig]
CONFIGS += [treadle.OnPolicyConfig]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_code_runs(page, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["page.py"])
    Path("page.py").write_text(script := "\n".join(blocks(page, "python")))
    if '"fsdp"' in script and not FSDP:
        pytest.skip("needs a later torch")
    if "launch(" in script:
        succeed("page.py")
    else:
        runpy.run_path("page.py", run_name="__main__")
    if page.name == "README.md":
        assert float(capsys.readouterr().out.split()[0]) > 0.95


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
