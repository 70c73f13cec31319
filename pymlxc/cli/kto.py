"""`pymlxc kto`: train on replies that are each marked good or bad, by KTO."""

import argparse

from pymlxc.cli import preferences
from pymlxc.cli.command import Report
from pymlxc.train.methods.preference.settings import KTOSettings

SUMMARY = "Train on replies that are each marked good or bad, by KTO"
EXAMPLE = (
    "pymlxc kto --model HuggingFaceTB/SmolLM2-135M-Instruct --data labelled.jsonl --out adapter"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    preferences.add_flags(parser, KTOSettings)


def run(args: argparse.Namespace) -> Report:
    return preferences.run(args)
