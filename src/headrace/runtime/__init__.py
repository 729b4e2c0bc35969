"""The runtime: where weights live, how they and the tokens travel between ranks, and the executor of plans."""
