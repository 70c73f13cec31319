from dataclasses import dataclass

import pytest

from pymlxc.common.extras import MissingExtraError, require
from pymlxc.common.options import apply_options, option


@dataclass
class Config:
    top_k: int = 0
    seed: int = 0

    def __post_init__(self):
        if self.top_k < 0:
            raise ValueError("negative top_k")


def test_keywords_follow_options_and_the_original_is_untouched():
    original = Config()
    options = [option(top_k=1, seed=1), None, option(top_k=2)]
    assert apply_options(original, options, {"seed": 3}) == Config(2, 3)
    assert original == Config()


def test_values_set_by_options_are_checked():
    with pytest.raises(ValueError, match="negative top_k"):
        apply_options(Config(), [option(top_k=-1)])


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ([], {"topk": 1}, "did you mean 'top_k'"),
        ([], {"set": 1}, "choose from top_k, seed"),
        (["cpu"], {}, "with_"),
        ([option(device="cpu")], {}, "'device' does not apply to Config"),
    ],
)
def test_a_wrong_option_is_named(options, keywords, message):
    with pytest.raises(TypeError, match=message):
        apply_options(Config(), options, keywords)


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(MissingExtraError, match=r'absent_package.*pip install "pymlxc\[llm\]"'):
        require("absent_package.part", "llm")
