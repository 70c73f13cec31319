"""Reading only the part of a prompt that an earlier one did not have."""

import weakref
from contextlib import suppress
from threading import Event

from pymlxc.generation.session import ModelSession
from pymlxc.models.decoder import Decoder


class PromptCache:
    """A session that is brought to each new prompt by the shortest way that gives the same."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.session = ModelSession(decoder)
        # Weak, as training overwrites a weight in place only if nothing else holds it.
        self._made_with: list[weakref.ref[object]] = []

    def read(self, ids: list[int], cancel: Event | None = None) -> int:
        """Make the session hold `ids`, and return how many of them it had read already."""
        weights = _weights(self._decoder)
        if [id(each()) for each in self._made_with] != list(map(id, weights)):
            self.session.reset()
        self._made_with = list(map(weakref.ref, weights))
        held, most = self.session.tokens(), len(ids) - 1  # the last is read for its logits
        most = min(most, len(held))
        if shared := next((at for at in range(most) if held[at] != ids[at]), most):
            # Sliding windows, running states and long rotary positions cannot always follow.
            with suppress(ValueError):
                if shared < len(held):
                    self.session.rewind(len(held) - shared)
                self.session.append(ids[shared:], cancel)
                return shared
        self.session.reset()
        self.session.prefill(ids, cancel)
        return 0


def _weights(decoder: Decoder) -> list[object]:
    """The arrays that the model now computes with. Whatever changes it replaces some of them."""
    updates = (site.lora for site in decoder.sites().values() if site.lora is not None)
    added = (array for update in updates for array in update.parameters().values())
    return [*decoder.parameters().values(), *added]
