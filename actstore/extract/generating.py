"""The options of `extract --generate`: what they can be combined with, and where the replies then come from."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from actstore.errors import UsageError, flag
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.replies import GENERATION_SETTINGS, Generation, Replying
from actstore.extract.register import changed_options
from actstore.extract.sampler import Sampler, placeholders, stored_replies
from actstore.models import Intervention, Model
from actstore.options import Device
from actstore.runtime import Executor
from actstore.storage import Storage
from actstore.store import Dataset


@dataclass(frozen=True)
class Generating:
    given: Mapping[str, Any]  # of GENERATION_SETTINGS
    device: Device
    executor: Executor
    dry_run: bool

    @property
    def is_asked(self) -> bool:
        return "generate" in self.given

    def settings(self) -> dict[str, Any]:
        """With the defaults, for the dataset's record."""
        return dataclasses.asdict(Generation(**self.given)) if self.is_asked else {}

    def check(self, cutting: Cutting, reply_column: str | None, stored: Dataset | None) -> None:
        """Refuse what can be told without the inputs and the model."""
        if self.given and not self.is_asked:
            option = flag(next(iter(self.given)))
            raise UsageError(f"{option} says how replies are sampled. Add {flag('generate', 'N')}, or leave it out.")
        if self.is_asked and reply_column is not None:
            raise UsageError(
                f"{flag('reply_column')} gives the replies, and {flag('generate')} has the model write them. "
                "Give only one."
            )
        if self.is_asked and cutting.window is not None:
            raise UsageError(
                f"{flag('generate')} continues whole texts, and {flag('window')} cuts them up. To continue the start "
                f"of each, use {flag('max_tokens')}."
            )
        asked = dict.fromkeys(GENERATION_SETTINGS) | self.settings()
        if stored and (differences := changed_options(stored.record.settings, asked)):
            raise UsageError(
                f"{stored.name!r} exists, and was made with different settings: {'; '.join(differences)}. "
                f"Choose another {flag('name')}, or delete it first with `actstore remove STORE {stored.name}`."
            )

    def check_model(self, model: Model, cutting: Cutting, is_chat: bool) -> None:
        if self.is_asked and (model.is_encoder or model.is_encoder_decoder):
            raise UsageError(f"{model.name} is an encoder, so it cannot continue a text. Leave out {flag('generate')}.")
        if self.is_asked and is_chat and cutting.max_tokens is not None:
            raise UsageError(
                f"{flag('max_tokens')} would cut off the generation prompt. Leave it out: {flag('generate')} limits "
                "the length of a reply."
            )

    def replying(
        self,
        storage: Storage,
        name: str,
        stored: Dataset | None,
        model: Model,
        intervention: Intervention | None,
        precision: Callable[[], str],
    ) -> Replying | None:
        if not self.is_asked:
            return None
        generation = Generation(**self.given)
        if stored:
            return Replying(model, generation, stored_replies(stored))
        if self.dry_run:
            return Replying(model, generation, placeholders(model, generation))
        edits = intervention or Intervention()
        sampler = Sampler(storage, name, model, generation, edits, precision, self.device, self.executor)
        return Replying(model, generation, sampler)

    def notes(self, stored: Dataset | None) -> list[str]:
        if self.is_asked and self.dry_run and not stored:
            return [
                "A dry run samples nothing. It stands in for each reply with question marks, at the greatest length."
            ]
        return []
