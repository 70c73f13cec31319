"""`publish`, which gives the export modules their `__all__`."""

import os
from types import SimpleNamespace

from pymlxc.common.exports import publish


def test_public_names_are_exported_in_order_and_modules_are_not():
    namespace = dict.fromkeys(["log10", "log2", "Array", "DTYPE_BOOL", "_hidden", "add"])
    namespace["os"] = os
    publish(namespace, SimpleNamespace(__all__=["add"]))
    assert namespace["__all__"] == ["DTYPE_BOOL", "Array", "log2", "log10", "add"]
