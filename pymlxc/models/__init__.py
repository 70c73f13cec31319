"""The one decoder, its blocks, and the layouts of its batches."""

from pymlxc.common.moved import forwarder

__getattr__ = forwarder(__name__)
