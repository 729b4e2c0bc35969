"""Finds the two ways in which ptxas 12 misallocates the registers of Hopper's asynchronous products.

One gives an operand that was loaded before a loop to another product's operand within it. The other uses registers
that a product in flight still needs. Both give wrong values silently, from PTX that is right.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from triton import knobs

_PRODUCTS = ("HGMMA", "QGMMA")  # of 16 and of 8 bits


class Instruction(NamedTuple):
    text: str
    opcode: str
    writes: frozenset
    reads: frozenset
    successors: tuple


def _registers(operand, count=1):
    return frozenset(int(first) + i for first in re.findall(r"\bR(\d+)", operand) for i in range(count))


def _writes_and_reads(opcode, operands):
    """A product reads only its left operand, if that is in registers."""
    if opcode.startswith(_PRODUCTS):
        return _registers(operands[0], int(opcode.split("x")[1]) // 2), _registers(operands[1], 4)
    operands = [x for x in operands if not re.fullmatch(r"!?U?P[T\d]", x)]
    if not operands or not operands[0].startswith("R") or re.search("SETP|R2P|BRX", opcode):
        return frozenset(), _registers(" ".join(operands))
    width = 4 if re.search(r"\.128|M88\.4", opcode) else 2 if re.search(r"\.64|M88\.2|\.WIDE|CS2R$", opcode) else 1
    return _registers(operands[0], width), _registers(" ".join(operands[1:]))


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return parse(subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True))


def parse(listing):
    lines = []
    labels = {}
    for label, line in re.findall(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(.*?) ?;$", listing, re.MULTILINE):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    program = []
    for place, line in enumerate(lines):
        guard, opcode, rest = re.fullmatch(r"(@\S+ )?(\S+) *(.*)", line).groups()
        operands = [x.strip() for x in rest.split(",")]
        jumps = [labels[x] for x in re.findall(r"\.L_\w+", rest)] if opcode.startswith(("BRA", "BRX")) else []
        leaves = opcode == "EXIT" or opcode == "BRX" or (opcode == "BRA" and len(operands) == 1)
        successors = (*jumps, place + 1) if guard or not leaves else tuple(jumps)
        program.append(Instruction(line, opcode, *_writes_and_reads(opcode, operands), successors))
    return program


def overwritten_operands(program):
    """The products with an untransposed right operand whose left one, on some path, no longer holds what was loaded."""
    loaded = {0: frozenset()}
    waiting = [0]
    while waiting:
        place = waiting.pop()
        x = program[place]
        copies = re.match(r"MOV|IMAD\.MOV|PRMT", x.opcode) and x.reads and x.reads <= loaded[place]
        after = loaded[place] | x.writes if copies or x.opcode.startswith(("LDSM", "LDL")) else loaded[place] - x.writes
        for successor in x.successors:
            if (common := loaded.get(successor, after) & after) != loaded.get(successor):
                loaded[successor] = common
                waiting.append(successor)
    products = [(program[place], held) for place, held in loaded.items() if program[place].opcode.startswith(_PRODUCTS)]
    return [x.text for x, held in products if "tnspB" not in x.text and not x.reads <= held]


def touched_in_flight(program):
    """The instructions that, on some path, change the operand of a product in flight, or touch its sum."""
    found = set()
    seen = set()
    waiting = [(0, ((),))]  # The groups of products in flight, of which the last is still open.
    while waiting:
        if (state := waiting.pop()) in seen:
            continue
        seen.add(state)
        place, groups = state
        x = program[place]
        is_product = x.opcode.startswith(_PRODUCTS)
        for product in (program[number] for group in groups for number in group):
            accumulates = is_product and x.writes == product.writes
            if x.writes & product.reads or (not accumulates and (x.writes | x.reads) & product.writes):
                found.add(x.text)
        if is_product:
            groups = (*groups[:-1], (*groups[-1], place), *[()] * ("gsb0" in x.text))
        elif x.opcode == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(x.text.split()[-1], 16) :]
        assert len(groups) < 8, "Products are not waited for."
        waiting += [(successor, groups) for successor in x.successors]
    return sorted(found)


def faults(cubin):
    """The faulty instructions of an attention kernel, whose scores are its only products without a transposition."""
    program = disassemble(cubin)
    assert any(x.opcode.startswith(_PRODUCTS) for x in program)
    return overwritten_operands(program) + touched_in_flight(program)
