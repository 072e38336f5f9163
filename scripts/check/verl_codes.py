"""A tool and a reward for verl: the answer is a code that only the tool can give."""

from verl.tools.function_tool import function_tool

CODES = {"a": "47", "d": "82", "f": "19", "h": "63" * 200}  # the last overflows the context


@function_tool
def codes_find(key: str) -> str:
    """Give the code of a key.

    Args:
        key: One letter.
    """
    return CODES.get(key, "00")


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    return float(solution_str.endswith(f"It is {CODES[ground_truth]}."))
