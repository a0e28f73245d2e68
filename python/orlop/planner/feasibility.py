"""Where estimates find no layout that fits, looks for one by bounds that are never too high."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .fit import CALL_EFFORT, Fitter
from .memory import Figure
from .splits import Split, cheapest_splits


def possible_splits(
    fitter: Fitter, gpus: Sequence[int], cuts: Sequence[int], chunk: int, with_cpu: bool
) -> Iterator[Split]:
    """Those on GPUs that may fit in host memory, the smallest first.

    A stage needs at least the weights and KV that its card cannot hold. Each split's stages are
    then sized, which raises their bounds, until no split is left within the host's room.
    """
    rules, count = fitter.rules, cuts[-1]
    start, end = np.ogrid[: count + 1, : count + 1]
    sums = fitter.estimator(chunk).sums(start, end)
    is_cut = np.isin(np.arange(count + 1), cuts)
    bounds: dict[int | None, Figure] = {}
    for gpu in (None, *gpus):
        allowed = is_cut[start] & is_cut[end] & (start < end) & rules.allows(gpu, start, end)
        if gpu is None:
            allowed &= with_cpu & (end < count)
        room_bytes = 0 if gpu is None else fitter.room_bytes(gpu)
        if gpu is not None and fitter.tiered:
            room_bytes += sums.experts_may
        over_bytes = np.maximum(sums.fixed_bytes + sums.kv_bytes - room_bytes, 0)
        bounds[gpu] = np.where(allowed, over_bytes, np.inf)

    def host_bytes(split: Split) -> float:
        return float(sum(bounds[gpu][start, end] for gpu, start, end in split))

    tried: set[Split] = set()
    while splits := set(cheapest_splits(bounds, gpus)) - tried:
        fitter.effort += CALL_EFFORT << len(gpus)
        split = min(splits, key=lambda split: (host_bytes(split), repr(split)))
        if host_bytes(split) > fitter.host_room_bytes:
            return
        tried.add(split)
        for span in split:
            fit = fitter.best(span, chunk, rules.banned_on(split, span), 0)
            bounds[span[0]][span[1:]] = math.inf if fit.lacking_bytes else fit.part.host_bytes
        yield split
