"""A released import path. Its names live in `pymlxc.api.sft`."""

from pymlxc.common.moved import forwarder

__getattr__ = forwarder(__name__)
