"""Telling the name of a split, such as ``training_set``, from the name of a task."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
}
_WORDS = {**SPLIT_NAMES, "validate": "valid", "dev": "valid", "holdout": "test", "heldout": "test"}
_EITHER = ("eval", "evaluation")  # the test data, unless there is other test data
_FILLER = r"(?:datasets?|data|sets?|images?|imgs?|split|files|folder)"


def splits_among(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each name that means a split: the split, and the rest of the name (``seg`` for ``seg_train``).

    Apart from the plain names, one counts only if it has a partner: ``stress_test`` alone is a task.
    """
    found = {name: parsed for name in names if (parsed := _parse(name))}
    kinds = {(_WORDS.get(word), rest) for word, rest in found.values()}
    trained = {rest for split, rest in kinds if split == "train"}
    paired = trained & {rest for split, rest in kinds if split != "train"}
    return {
        name: (_WORDS.get(word) or ("valid" if ("test", rest) in kinds else "test"), rest)
        for name, (word, rest) in found.items()
        if rest in paired or name.lower() in SPLIT_NAMES
    }


def _parse(name: str) -> tuple[str, str] | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"{_FILLER}$", "", word) for word in re.findall(r"[^\W\d_]+|\d+", spaced)]
    telling = [word for word in words if word in _WORDS or word in _EITHER]
    if len(telling) != 1:
        return None
    return telling[0], "_".join(word for word in words if word not in ("", telling[0]))
