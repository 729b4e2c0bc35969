"""The sampler's cache: writing its entries, paged attention, and the decode steps of convolutions and scans."""
