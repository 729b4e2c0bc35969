"""Which tensor on disk is which weight."""
