"""CPU offloading: which weights, gradients, optimizer state and activations live in host memory."""

from dataclasses import dataclass

from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, WeightNode


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The placement of a run: what is offloaded to the host, and when weights are updated.

    `values`, `gradients` and `state` name the weights whose shards keep that on the host. A weight outside the chains
    is never in them.
    """

    values: frozenset[str] = frozenset()
    gradients: frozenset[str] = frozenset()
    state: frozenset[str] = frozenset()  # the master weights and Adam's moments
    inputs: frozenset[int] = frozenset()  # Blocks whose inputs wait on the host for their recompute.
    # Frozen, quantised weights that are dequantised once, and stay so on the GPU. No step reads their quantised form,
    # which waits on the host for the exports.
    dequantized: frozenset[str] = frozenset()
    early: bool = False  # A weight of a chain is updated once its gradient is whole, and that is not kept.
    accumulates: bool = False  # Gradient sums outlast a pass, and it adds to them. Several passes share one update.
    piece: int = 1 << 24  # Elements that an update brings from the host at a time.

    @property
    def offloads(self) -> bool:
        return bool(self.values or self.gradients or self.state or self.inputs)

    def holds_on_host(self, weight: WeightNode) -> bool:
        """Whether the weight's stored form is in host memory, by this placement or in any."""
        return weight.hosted or weight.name in self.values or weight.name in self.dequantized

    def reads_on_host(self, weight: WeightNode, mesh: Mesh) -> bool:
        """Whether uses read the weight where it is, in host memory. Only the rows that they look up cross the link."""
        return weight.hosted or (weight.looked_up and weight.name in self.values and mesh.share(weight, 0).shards == 1)

    def arrives(self, weight: WeightNode, mesh: Mesh) -> bool:
        """Whether uses find the weight in a chain's buffer: gathered, copied from the host or dequantised."""
        copied = weight.name in self.values and not weight.looked_up
        dequantizes = weight.dequantizes and weight.name not in self.dequantized
        return dequantizes or copied or mesh.share(weight, 0).shards > 1

    def lands(self, weight: WeightNode, mesh: Mesh) -> bool:
        """Whether a gather brings the weight's quantised form from elsewhere. It needs room until it is dequantised."""
        return weight.dequantizes and (weight.name in self.values or mesh.share(weight, 0).shards > 1)

    def sums_in_buffer(self, weight: WeightNode) -> bool:
        """Whether the weight's gradient is summed in a chain's buffer, as the GPU has no lasting room for it."""
        return weight.name in self.gradients or (self.early and weight.chain is not None and not weight.frozen)

    def loads(self, weight: WeightNode) -> bool:
        """Whether the weight's update needs anything from the host."""
        return not weight.frozen and any(weight.name in names for names in (self.values, self.gradients, self.state))


def all_on_host(model_graph: ModelGraph, *, recompute: bool, early: bool) -> Placement:
    """The placement that offloads everything, and so takes the least GPU memory."""
    chained = frozenset(name for name, weight in model_graph.weights.items() if weight.chain)
    trained = chained & frozenset(model_graph.trained)
    return Placement(
        values=chained,
        gradients=frozenset() if early else trained,
        state=trained,
        inputs=frozenset(model_graph.backward_layers if recompute else ()),
        early=early,
    )
