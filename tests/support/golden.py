"""go-mlx's small recorded cases."""

import json

from pymlxc import core as mx


def small_cases(golden):
    """The cases by name, with each tensor as a float32 Array."""

    def tensor(fields):
        return mx.array(fields["data"], "float32").reshape(fields["shape"])

    text = (golden / "run.json").read_text()
    return json.loads(text, object_hook=lambda d: tensor(d) if "data" in d else d)["cases"]
