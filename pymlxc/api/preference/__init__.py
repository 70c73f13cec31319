"""Training on preferences: DPO with its kin, and KTO."""

from pymlxc.api.preference.train import (
    DPOConfig as DPOConfig,
    KTOConfig as KTOConfig,
    PreferenceResult as PreferenceResult,
    train_dpo as train_dpo,
    train_kto as train_kto,
)
from pymlxc.common.exports import publish as _publish
from pymlxc.train.methods.preference.feed import PreferenceDataReport as PreferenceDataReport
from pymlxc.train.methods.preference.losses import Replies as Replies

_publish(globals())
