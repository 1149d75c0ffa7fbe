"""The variants that a kernel's tuning records add to a file. Each serves the GPU that it was tuned on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilec.abi.signature import Constant
from tilec.abi.variant import Variant
from tilec.api.classified import Classified
from tilec.api.kernel import Kernel
from tilec.export.variants import Served
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Entry, variant_in


def tuned_variants(kernel: Kernel, numbers: Mapping[str, Constant]) -> Iterator[Served]:
    """Narrow ones first, since a call from Python prefers its own record to one that only covers it."""
    records, usual = kernel.records, kernel.classify((), numbers).variant
    entries = records.entries().values() if records and records.exist() else ()
    found = [(entry, variant) for entry in entries if (variant := variant_in(entry, usual))]
    for entry, variant in sorted(found, key=lambda pair: sum(x.high - x.low for _, x in pair[1].sizes)):
        call = TunableCall(kernel.declaration, partial(_call_of, kernel, numbers, entry, variant))
        is_for_this_kernel = all(entry[field] == value for field, value in call.key(entry["gpu"]).items())
        if records and is_for_this_kernel and (binary := call.recorded_binary(records, entry["gpu"])):
            yield Served(variant, (binary,), gpu=entry["gpu"])


def _call_of(
    kernel: Kernel,
    numbers: Mapping[str, Constant],
    entry: Entry,
    variant: Variant,
    more: Mapping[str, Constant],
) -> Classified:
    """With the sizes that it was tuned at, which pick the tiles where the record has only constants."""
    sizes = measured.get("sizes") if isinstance(measured := entry.get("measured"), dict) else None
    given = sizes if isinstance(sizes, dict) else {}
    known = {
        name: x
        for name, kind in variant.sizes
        if type(x := given.get(name)) is int and kind.low <= x <= kind.high
    }
    return replace(kernel.classify((), {**numbers, **more}), variant=variant, sizes=known)
