"""Linear attention and state spaces: the chunked scan of Gated DeltaNet and Mamba2, and their short convolution."""
