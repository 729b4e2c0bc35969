"""The stages of DeepSeek-V4, whose layers share only the experts with those of other families.

The residual is N streams side by side, [T, N * H]. Around attention, and again around the experts, one stage collapses
them to [T, H] and another expands the result back into them.
"""
