"""The kinds of token exchange that `--exchange` names, as plain data: what each sends, holds and needs of a machine.

P ranks each send up to C rows to each other. The token dispatchers that run them are in `runtime/moe/`.
"""

from dataclasses import dataclass
from typing import ClassVar

from headrace.errors import UserError


@dataclass(frozen=True)
class Exchange:
    """NCCL's all-to-all, which is the default. The other kinds state how they differ from it."""

    name: ClassVar[str] = "collective"
    is_all_to_all: ClassVar[bool] = True  # NCCL then takes memory for each peer, and unused rows cross the links too.

    def buffer_bytes(self, ranks: int, message: int, row: int, top_k: int) -> int:
        """The memory that a rank keeps for the whole run, for messages of `message` rows of `row` bytes."""
        return 0

    def takes(self, ep: int, domain: int) -> bool:
        """Whether it can join groups of `ep` ranks, where an NVLink domain has `domain` ranks."""
        return True

    def check_group(self, ep: int, domain: int) -> None:
        """Refuses the groups that it does not take."""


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
                f"Give an --ep that divides {domain}, or use --exchange collective."
            )


EXCHANGES = {kind.name: kind for kind in (Exchange(), PeerExchange())}
