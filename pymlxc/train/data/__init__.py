"""Training data: from files to samples, to examples, to planned micro-batches."""

from pymlxc.common.moved import forwarder

__getattr__ = forwarder(__name__)
