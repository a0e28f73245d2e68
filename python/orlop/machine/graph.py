"""Memories, processors and the links between them."""

from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx

from ..runtime import Cuda, Virtual

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Host:
    free_bytes: int
    cores: int
    bandwidth_gbs: float
    """What all cores together read from memory."""
    shared_gbs: float
    """What the cores and the links can draw at the same time."""
    matvec_gbs: float
    """Quantised weights that all cores get through in decode."""
    matmul_gflops: float
    pin_limit_bytes: int | None = None


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    """Before the driver's context takes `overhead_bytes` of it."""
    overhead_bytes: int
    bandwidth_gbs: float
    tflops: float
    link_gbs: float
    pageable_link_gbs: float
    device: Cuda | Virtual = field(default=Cuda(), compare=False)
    """What the runtime opens for it."""


@dataclass(frozen=True)
class Machine:
    name: str
    host: Host
    gpus: tuple[Gpu, ...] = ()
    emulated: bool = False

    @cached_property
    def graph(self) -> "nx.DiGraph[str]":
        """Edges point the way weights travel, and carry their rate as `gbs`."""
        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_node("ram", kind="memory", free_bytes=self.host.free_bytes)
        graph.add_node("bus", kind="switch")
        graph.add_node("cpu", kind="processor")
        graph.add_edge("ram", "bus", gbs=self.host.shared_gbs)
        graph.add_edge("bus", "cpu", gbs=self.host.bandwidth_gbs)
        for index, gpu in enumerate(self.gpus):
            graph.add_node(f"vram{index}", kind="memory", free_bytes=gpu.free_bytes)
            graph.add_node(f"gpu{index}", kind="processor")
            graph.add_edge("bus", f"vram{index}", gbs=gpu.link_gbs)
            graph.add_edge(f"vram{index}", f"gpu{index}", gbs=gpu.bandwidth_gbs)
        return graph

    def host_flow_gbs(self, gpu: int, cpu_gbs: float = 0.0) -> float:
        """The rate at which host memory feeds a GPU and a CPU that takes up to `cpu_gbs`."""
        graph = self.graph.copy()
        graph.add_edge(f"gpu{gpu}", "work")
        graph.add_edge("cpu", "work", gbs=cpu_gbs)
        return float(nx.maximum_flow_value(graph, "ram", "work", capacity="gbs"))
