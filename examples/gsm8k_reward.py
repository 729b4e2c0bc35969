"""A reward for GSM8K (Cobbe et al., 2021), which recipes/gsm8k.yaml names. TRL's trainer takes it too."""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
MARKED = re.compile(r"\\boxed\{([^}]*)|^####[ $]*([-\d.,]+)[ \t]*$", re.MULTILINE)


def final_number(text: str) -> Decimal | None:
    """The number in the last `\\boxed{}` or `#### 72`. A text with neither gives its last number."""
    text = text.replace("{,}", ",")
    marked = ["".join(groups) for groups in MARKED.findall(text)]
    numbers = NUMBER.findall(marked[-1])[:1] if marked else NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 for each completion whose result is that of the data's column `answer`, and else 0."""
    texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    results = [Decimal(solution.rpartition("####")[2].replace(",", "")) for solution in answer]
    return [float(final_number(text) == result) for text, result in zip(texts, results, strict=True)]
