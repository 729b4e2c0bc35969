"""torch.distributed: process groups, NCCL's settings, symmetric memory, DeepEP, and the watchdog for hangs."""
