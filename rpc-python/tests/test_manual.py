"""The programs of the manual's Python page."""

import re
from pathlib import Path

import pytest
from support import LOOPBACK

PAGE = Path(__file__).parents[2] / "docs" / "python.md"
PROGRAMS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize("index", range(len(PROGRAMS)))
def test_a_program_runs_as_written(index: int, address: str) -> None:
    names: dict[str, object] = {}
    assert "assert " in PROGRAMS[index]
    exec(PROGRAMS[index].replace(LOOPBACK, address), names)
    if index == 0:
        assert names["cache"].nonzero()[0].tolist() == [*range(8192, 16384), *range(32768, 40960)]
