"""Collects every contender's result, and ends the run with the table and the chart."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import report
from contest import Contest

CONTEST = pytest.StashKey[Contest]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--chart", type=Path, help="write the ratios to this SVG file")


@pytest.fixture(scope="session")
def contest(pytestconfig: pytest.Config) -> Iterator[Contest]:
    with tempfile.TemporaryDirectory() as folder:
        yield pytestconfig.stash.setdefault(CONTEST, Contest(Path(folder)))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if CONTEST in config.stash:
        results = config.stash[CONTEST].results
        terminalreporter.write_line(report.table(results))
        if chart := config.getoption("chart"):
            chart.write_text(report.chart(results), encoding="utf-8")
