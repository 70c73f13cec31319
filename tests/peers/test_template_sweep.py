"""All the real chat templates, which are too many for every run of the main suite."""

from support.template_sweep import sweep


def test_every_template_on_every_kind_of_chat(shared, tmp_path):
    counts = sweep(sorted((shared / "real" / "templates").glob("*.jinja")), tmp_path)
    print(dict(counts))
    assert counts["whole"] > counts["refused"] + counts["loss reported"]
