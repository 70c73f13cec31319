"""A released import path. Its names live in `pymlxc.api.distill`."""

from pymlxc.common.moved import forwarder

__getattr__ = forwarder(__name__)
