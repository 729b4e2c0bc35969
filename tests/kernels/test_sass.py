"""The check of machine code finds each of its faults in a small loop."""

import pytest

pytest.importorskip("triton")

from tests.kernels import sass

SCORES = "HGMMA.64x64x16.F32.BF16 R56, R148, gdesc[UR16], RZ, !UPT, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"


def loop(*body):
    lines = ["LDSM.16.M88.4 R148, [R9]", ".L_x_0:", *body, "@P0 BRA `(.L_x_0)", "EXIT"]
    return sass.parse("\n".join(x if x.endswith(":") else f"  /*0000*/ {x} ;" for x in lines))


@pytest.mark.parametrize(("register", "found"), [(151, [SCORES]), (152, [])])
def test_an_operand_must_outlast_its_loop(register, found):
    program = loop(SCORES, WAIT, f"F2FP.BF16.F32.PACK_AB R{register}, R57, R56")
    assert sass.overwritten_operands(program) == found
    assert sass.touched_in_flight(program) == []


@pytest.mark.parametrize(
    ("instruction", "is_fault"), [("MOV R151, R2", True), ("FMUL R2, R87, R3", True), ("FMUL R88, R148, R3", False)]
)
def test_a_product_in_flight_keeps_its_registers(instruction, is_fault):
    assert sass.touched_in_flight(loop(SCORES, instruction, WAIT)) == [instruction] * is_fault
