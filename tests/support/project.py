"""Where things are. The package under test may be installed, with no source beside tests/."""

from pathlib import Path

import pymlxc

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(pymlxc.__file__).parent
