"""A call on its way to a binary: its variant is known, and its own sizes have yet to pick configurations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilec.abi.plan import Compiled
from tilec.abi.variant import Variant
from tilec.api.compile_cache import Instance
from tilec.api.options import Options
from tilec.errors import ArgumentError
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import target_named
from tilec.runtime import driver


@dataclass(frozen=True)
class Classified:
    instance: Instance
    variant: Variant  # which tuning records and exported C go by
    sizes: Mapping[str, int]  # those that are known
    gpu: int | None
    options: Options

    def picked(self, card: DataSheet | None = None) -> tuple[Instance, Variant]:
        """Where a size is not known, the compiler goes by the largest sizes of the variant."""
        if self._unknown():
            return self.instance, self.variant
        variant = self.instance.picked(
            self.variant, self.sizes, lambda: card or self.card(), self.options.pipeline
        )
        return self.instance, variant

    def compiled(self, card: DataSheet | None = None) -> Compiled:
        return self.instance.compiled(self.picked(card)[1], self.options.pipeline)

    def with_portable_clusters(self) -> Classified:
        return replace(self, variant=replace(self.variant, portable_clusters=True))

    def compiled_for_every_card(self) -> list[Compiled]:
        """This machine's, and those of the target that we know: a cache may be made for other machines."""
        for name in self._unknown():
            raise ArgumentError(
                f"`compile_ahead` needs the size {name}",
                hint=f"give it a value or a range, as in {name}=range(1, 4097)",
            )
        target = target_named(self.variant.target)
        return [
            self.compiled(card) for card in dict.fromkeys((self.card(), target.card, *target.other_cards))
        ]

    def card(self) -> DataSheet:
        if self.options.backend in ("sim", "ref"):
            return target_named(self.variant.target).card
        return driver.card_for(self.variant.target, self.gpu)

    def _unknown(self) -> list[str]:
        return [name for name, _ in self.variant.sizes if name not in self.sizes]
