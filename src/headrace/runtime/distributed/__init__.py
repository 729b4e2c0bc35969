"""torch.distributed: process groups, NCCL's settings, symmetric memory, and the watchdog for hangs."""
