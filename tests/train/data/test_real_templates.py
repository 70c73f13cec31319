"""Real templates that each need another repair. The peer tests run all the others."""

from support.template_sweep import sweep

NAMES = ("axo--mistral_v2v3", "ollama--gemma4_31b", "trl--deepseekv3", "trl--glm4moe", "trl--qwen3")


def test_no_text_is_lost_unreported_and_only_replies_are_trained(shared, tmp_path):
    counts = sweep([shared / "real" / "templates" / f"{name}.jinja" for name in NAMES], tmp_path)
    assert counts["whole"] > counts["refused"] + counts["loss reported"]
