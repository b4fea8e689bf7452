"""Telling the name of a split, such as ``training_set``, from the name of a task or a class."""

import re
from collections.abc import Collection, Iterable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
}
_TELLS_SPLITS = (
    r"(is|in|for)?(train(ing)?|test(ing)?|val(id(ation)?)?|holdout|heldout)(set|img|image|idx|ind(ex|ices)|mask)?"
    r"|.*split.*|(k|cv)?folds?"
)
_WORDS = {**SPLIT_NAMES, "validate": "valid", "dev": "valid", "holdout": "test", "heldout": "test"}
_EITHER = ("eval", "evaluation")  # the test data, unless there is other test data
_FILLER = r"(?:datasets?|data|sets?|images?|imgs?|split|files|folder)"


def parse_split(name: str) -> tuple[str, str] | None:
    """Return the one word of a name that means a split, and the rest: ``("train", "seg")`` for ``seg_train``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("trainval", "train")
    words = [re.sub(f"{_FILLER}$", "", word) for word in re.findall(r"[^\W\d_]+|\d+", spaced)]
    telling = [word for word in words if word in _WORDS or word in _EITHER]
    if len(telling) != 1:
        return None
    return telling[0], "_".join(word for word in words if word not in ("", telling[0]))


def split_named(name: str) -> str | None:
    """Return the split that a name such as ``val_annotations`` mentions, if it mentions one."""
    return _WORDS.get(parsed[0], "test") if (parsed := parse_split(name)) else None


def splits_among(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the split and the rest of each name that means a split.

    Apart from the plain names, one counts only if it has a partner: ``stress_test`` alone is a task.
    """
    found = {name: parsed for name in names if (parsed := parse_split(name))}
    kinds = {(_WORDS.get(word), rest) for word, rest in found.values()}
    trained = {rest for split, rest in kinds if split == "train"}
    paired = trained & {rest for split, rest in kinds if split != "train"}
    return {
        name: (_WORDS.get(word) or ("valid" if ("test", rest) in kinds else "test"), rest)
        for name, (word, rest) in found.items()
        if rest in paired or name.lower() in SPLIT_NAMES
    }


def split_in(values: Collection[str]) -> dict[str, str]:
    """Return the split of each value of a table's column that means one. These need no partner."""
    return {
        name: split for name, (split, _) in splits_among({"train", "val", *values}).items() if name in values
    }


def could_tell_splits(name: str) -> bool:
    """Return whether a column, an array or a file of this name may say which examples are held out."""
    return bool(re.fullmatch(_TELLS_SPLITS, re.sub(r"[\W_]", "", name.lower())))


def names_splits(values: Iterable[str]) -> bool:
    """Return whether the values of a column are mostly names of splits. ``train`` alone may be a class."""
    distinct = set(values) - {""}
    splits = split_in(distinct)
    kinds = set(splits.values())
    paired = bool(kinds - {"train"}) and ("train" in kinds or len(splits) == len(distinct))
    return paired and 2 * len(splits) >= len(distinct)


def sound_held_out(names: Collection[str]) -> list[str]:
    """Return the names that sound like held-out data: ``test``, ``test1`` or ``val_set``, but not ``test_tube``."""
    paired, opposed = splits_among(names), "invalid" in map(str.lower, names)
    return sorted(
        name
        for name in names
        if (parsed := parse_split(name))
        and split_named(name) != "train"
        and not (opposed and parsed[0] == "valid")
        and (name in paired or (parsed[0] != "dev" and re.fullmatch(r"\d*|public|private", parsed[1])))
    )
