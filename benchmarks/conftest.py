"""Collects every contender's result, and ends the run with the table and the chart."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import report
from contest import Contest

CONTEST = pytest.StashKey[Contest]()


@pytest.fixture(scope="session")
def contest(pytestconfig: pytest.Config) -> Iterator[Contest]:
    with tempfile.TemporaryDirectory() as folder, closing(Contest(Path(folder))) as contest:
        yield pytestconfig.stash.setdefault(CONTEST, contest)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if CONTEST in config.stash:
        terminalreporter.write_line(report.table(config.stash[CONTEST].results))
