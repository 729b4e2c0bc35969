"""The parts that families are built from: each a small config, beside the stages that it stands for."""
