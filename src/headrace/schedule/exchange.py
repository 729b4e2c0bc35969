"""The kinds of token exchange that `--exchange` names, as plain data: what each sends, holds and needs of a machine.

The token dispatchers that run them are in `runtime/moe/`.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from headrace.errors import UserError

OR_COLLECTIVE = "use --exchange collective."


class TokenShape(NamedTuple):
    """The sizes of what a model's tokens take to their experts."""

    width: int  # of an expert's input and output
    experts: int
    top_k: int


@dataclass(frozen=True)
class Exchange:
    """NCCL's all-to-all, which is the default. The other kinds state how they differ from it."""

    name: ClassVar[str] = "collective"
    is_all_to_all: ClassVar[bool] = True  # NCCL then takes memory for each peer, and unused rows cross the links too.
    receives_worst_case: ClassVar[bool] = False  # Whether a rank must have room for every token of its group.

    def buffer_bytes(self, ranks: int, message: int, row: int, top_k: int) -> int:
        """The memory that a rank keeps for the whole run, to get `message` rows of `row` bytes from each rank."""
        return 0

    def takes(self, ep: int, domain: int) -> bool:
        """Whether a mesh that is left open may get groups of `ep` ranks, where an NVLink domain has `domain` ranks."""
        return True

    def check_group(self, ep: int, domain: int) -> None:
        """Refuses groups that it cannot join."""

    def check_tokens(self, ep: int, shape: TokenShape, dtype: str, deterministic: bool) -> None:
        """Refuses tokens that it cannot send among `ep` ranks as the run's options ask."""


@dataclass(frozen=True)
class PeerExchange(Exchange):
    """Writes into the other ranks' symmetric memory."""

    name = "peer"
    is_all_to_all = False

    def buffer_bytes(self, ranks: int, message: int, row: int, top_k: int) -> int:
        return ranks * message * max(row, 2 * top_k * 4)  # Experts and their weights travel apart from the rows.

    def takes(self, ep: int, domain: int) -> bool:
        return domain % ep == 0

    def check_group(self, ep: int, domain: int) -> None:
        if not self.takes(ep, domain):
            raise UserError(
                f"--exchange peer needs each --ep group in one NVLink domain, and those have {domain} ranks. "
                f"Give an --ep that divides {domain}, or {OR_COLLECTIVE}"
            )


@dataclass(frozen=True)
class DeepEpExchange(Exchange):
    """DeepEP (https://github.com/deepseek-ai/DeepEP), with the limits and the buffers of its releases 1.2.1 and 2.1.

    Within a node that is its `Buffer`. Across nodes `Buffer` makes the host wait for each dispatch, which a graph
    cannot do, so there it is the `ElasticBuffer` of release 2.
    """

    node: int  # ranks

    name = "deepep"
    is_all_to_all = False
    receives_worst_case = True  # It checks no bound as it writes.

    def spans_nodes(self, ep: int) -> bool:
        return self.node % ep != 0

    def buffer_bytes(self, ranks: int, message: int, row: int, top_k: int) -> int:
        landing = ranks * message * row  # of a dispatch that overlaps other work, on a stream with memory of its own
        if self.spans_nodes(ranks):
            # A slot for each token of the group, two more on the way to each node, and 1,280 of padding for each node.
            nodes = ranks // self.node
            return landing + ((ranks + 2 * nodes) * message + 1280 * nodes) * (row + 12 * top_k + 32)
        # A queue of 256 tokens for each rank and each of 10 channels, and a workspace.
        return landing + 10 * ranks * 256 * (row + 2064) + (32 << 20)

    def takes(self, ep: int, domain: int) -> bool:
        return ep in (1, 2, 4, 8) and not self.spans_nodes(ep)

    def check_group(self, ep: int, domain: int) -> None:
        near = min(ep, domain)
        if not self.spans_nodes(ep) and not self.takes(ep, domain):
            raise UserError(
                f"--exchange deepep joins 2, 4 or 8 ranks of a node, not {ep}. Change --ep, or {OR_COLLECTIVE}"
            )
        if self.spans_nodes(ep) and (ep % self.node or max(ep, domain) % near or near > 64 or ep > 32 * near):
            raise UserError(
                f"--exchange deepep cannot join {ep} ranks, where a node has {self.node} and an NVLink domain "
                f"{domain}. A group that leaves its node must take whole nodes of one domain, or up to 32 whole "
                f"domains, with up to 64 ranks in each. Change --ep, or {OR_COLLECTIVE}"
            )

    def check_tokens(self, ep: int, shape: TokenShape, dtype: str, deterministic: bool) -> None:
        if dtype != "bfloat16":
            raise UserError(f"--exchange deepep sums only bfloat16. Leave --dtype out, or {OR_COLLECTIVE}")
        # A warp moves 256 elements at a time, and a token must fit in its 16 KiB of shared memory beside a barrier.
        if shape.width % 256 or shape.width >= 8192 or shape.top_k > 32:
            raise UserError(
                "--exchange deepep takes tokens whose width is a multiple of 256 below 8,192, with up to 32 experts "
                f"each. This model's are {shape.width:,} wide, with {shape.top_k}. Use --exchange collective."
            )
        local_experts = -(-shape.experts // ep)
        # One of 128 threads counts each expert. Across nodes they also count up to 64 ranks, and 2,048 experts in all.
        most = min(64, 2048 // ep) if self.spans_nodes(ep) else 128
        if local_experts > most:
            raise UserError(
                f"--exchange deepep takes up to {most} experts on a rank, and --ep {ep} leaves {local_experts}. "
                f"Change --ep, or {OR_COLLECTIVE}"
            )
        if deterministic and self.spans_nodes(ep):
            raise UserError(
                "Across nodes, --exchange deepep receives tokens in no fixed order, so the run cannot be "
                f"--deterministic. Keep each --ep group within a node, or {OR_COLLECTIVE}"
            )


def choose_exchange(name: str, ranks_per_node: int) -> Exchange:
    return {kind.name: kind for kind in (Exchange(), PeerExchange(), DeepEpExchange(ranks_per_node))}[name]
