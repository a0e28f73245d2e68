"""How fast the CPU gets through a model's weights, which for some types is below memory's rate."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ..files.tensor_types import TENSOR_TYPES
from ..machine import Host
from ..models.program import Program
from ..runtime import LayerCost

CORE_GBS = {
    **dict.fromkeys(("TQ1_0", "PTQ1_0"), 2.2),
    **dict.fromkeys(("IQ1_S", "IQ1_M", "Q1_0"), 2.8),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ3_XXS"), 3.4),
    **dict.fromkeys(("IQ2_S", "IQ3_S"), 4.0),
    **dict.fromkeys(("Q2_0", "PQ2_0"), 6.0),
}
"""What a typical AVX2 core can unpack: 60 to 75% of the Zen 5 core of docs/cpu.md.

Other types keep up with the probe's Q4_K.
"""

_BYTES_EACH = {name: size / values for name, values, size in TENSOR_TYPES.values()}


def cpu_gbs(program: Program, costs: Sequence[LayerCost], host: Host, threads: int) -> float:
    """For the mix of types in the experts, or else in all the matrices that the layers multiply.

    It is the probe's rate for this model, if there is one.
    """
    if (times := host.kernels) and times.experts_s:
        # One token's few experts would not outweigh the router and the sum.
        rows, seconds = times.experts_s[:2][-1]
        sample = [costs[n] for n in times.expert_layers]
        picked = times.experts * (1 - (1 - sample[0].experts_used / times.experts) ** rows)
        read_bytes = picked * fmean(cost.expert_bytes for cost in sample)
        return min(read_bytes / seconds / 1e9, host.bandwidth_gbs)
    if times and times.dense_s:
        read_bytes = sum(cost.dense_bytes for cost in costs[: times.layers])
        return min(read_bytes / times.dense_s[0][1] / 1e9, host.bandwidth_gbs)
    cores = min(threads, host.cores)
    usual_gbs = host.matvec_gbs * min(threads / host.cores, 1)
    matrices = [each for each in program.weights if each.rows > 1 and each.name.startswith("blk.")]
    sizes: Counter[str] = Counter()
    for each in [each for each in matrices if each.experts > 1] or matrices:
        sizes[each.type] += int(each.experts * each.rows * each.columns * _BYTES_EACH[each.type])
    extra_ns = sum(
        size * max(1 / (cores * CORE_GBS[name]) - 1 / usual_gbs, 0)
        for name, size in sizes.items()
        if name in CORE_GBS
    )
    return 1 / (1 / usual_gbs + extra_ns / sizes.total()) if extra_ns else usual_gbs
