"""`pymlxc dpo`: train on pairs of a chosen and a rejected reply, by DPO, IPO, ORPO or SimPO."""

import argparse

from pymlxc.cli import preferences
from pymlxc.cli.command import Report
from pymlxc.train.methods.preference.settings import DPOSettings

SUMMARY = "Train on pairs of a chosen and a rejected reply, by DPO, IPO, ORPO or SimPO"
EXAMPLE = "pymlxc dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --out adapter"


def add_flags(parser: argparse.ArgumentParser) -> None:
    preferences.add_flags(parser, DPOSettings)


def run(args: argparse.Namespace) -> Report:
    return preferences.run(args)
