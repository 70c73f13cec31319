"""Checks of a fused or exported model against its base and adapter."""

from pymlxc.api.export.checker import ExportCheck as ExportCheck, ExportChecker as ExportChecker
from pymlxc.common.exports import publish as _publish

_publish(globals())
