"""From image files to tokens and pixels, with transformers' image processors."""
