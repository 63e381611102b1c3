"""The manual's programs that need other libraries."""

import pytest

from tests.test_docs import PROGRAMS, needs_ecosystem, run_twice


@pytest.mark.parametrize("name", [k for k, text in PROGRAMS.items() if needs_ecosystem(text)])
def test_program_runs_twice_in_one_folder(name, monkeypatch, capsys):
    run_twice(PROGRAMS[name], monkeypatch)
    assert "nan" not in capsys.readouterr().out.split()
