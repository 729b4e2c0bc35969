"""Random tensors under the names and scale conventions of ModelOpt and compressed-tensors, with their true values."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _four_bits(kind, module, rows, columns):
    codes = torch.randint(16, (rows, columns))
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    if kind == "int4":
        scales = (torch.rand(rows, 1 if "o_proj" in module else columns // 32) / 30).bfloat16()
        shape = torch.tensor([rows, columns])
        tensors = {"weight_packed": pairs.view(torch.int32), "weight_scale": scales, "weight_shape": shape}
        return tensors, (codes - 8) * scales.float().repeat_interleave(columns // scales.shape[1], 1)
    if kind == "mxfp4":
        exponents = torch.randint(119, 124, (rows, columns // 32))
        tensors = {"weight_packed": pairs, "weight_scale": exponents.to(torch.uint8)}
        return tensors, E2M1[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    scales = (torch.rand(rows, columns // 16) * 400).to(torch.float8_e4m3fn)
    factor = 2.0 ** torch.randint(-15, -12, ())
    if kind == "modelopt":
        tensors = {"weight": pairs, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, E2M1[codes] * (factor * scales.float()).repeat_interleave(16, 1)


def _fp8(kind, rows, columns):
    shape, dtype = {
        "fp8 block": ((-(-rows // 128), -(-columns // 128)), torch.bfloat16),
        "fp8 channel": ((rows, 1), torch.bfloat16),
        "fp8 tensor": ((1,), torch.bfloat16),
        "modelopt fp8": ((), torch.float32),
        "modelopt fp8 channel": ((rows,), torch.float32),
    }[kind]
    codes = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
    scales = ((torch.rand(shape) + 0.5) / 500).to(dtype)
    if kind == "fp8 block":
        spread = torch.kron(scales.float(), torch.ones(128, 128))[:rows, :columns]
    else:
        spread = scales.float().reshape(-1, 1)
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(1.0)}, codes.float() * spread


def quantized_module(kind, module, shape):
    """A linear module's tensors, and the weight that they stand for."""
    tensors, values = _fp8(kind, *shape) if "fp8" in kind else _four_bits(kind, module, *shape)
    return {f"{module}.{name}": x for name, x in tensors.items()}, values
