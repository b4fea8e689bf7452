"""Renaming, joining and forgetting a model's classes, and merging two models."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.data.images import natural_key, plain_name
from crwn_avalanche.features.store import remove_from_stores
from crwn_avalanche.models.closed_form.centroid_net import CentroidNet, as_centroid_net
from crwn_avalanche.serving.class_names import ClassMatcher, check_spelling
from crwn_avalanche.serving.folder import ModelOrFolder, editing, opened
from crwn_avalanche.serving.new_examples import drop_outputs, enter_classes


@dataclasses.dataclass(frozen=True)
class Merged:
    """What ``merge`` added.

    Attributes:
        new_classes: The classes that only the other model had.
        joined_classes: Those that both had, by name.
        examples: How many examples were new.
        shared: How many both had learned.
    """

    new_classes: list[str]
    joined_classes: list[str]
    examples: int
    shared: int


def rename(
    model: ModelOrFolder,
    old: str | int,
    new: str | int,
    *,
    join: bool = False,
    out: str | Path | None = None,
    dry_run: bool = False,
) -> None:
    """Give a class another name.

    Args:
        model: A model, which is changed in place, or the folder of one.
        old: The class's name.
        new: Its new one.
        join: If a class has that name already, make one class of the two. Only a ``CentroidNet`` can.
        out: As for ``learn``.
        dry_run: Check the change, and store nothing.
    """
    old, new = plain_name(old), plain_name(new)
    if not new.strip() or new != new.strip():
        raise CRWNError(f"a class cannot be called {new!r}, which is empty or has spaces at an end")
    with editing(model, "rename", out=out, dry_run=dry_run) as edit:
        catalog = edit.model.catalog
        names = list(
            dict.fromkeys(n for label in (None, *edit.model.task_labels) for n in catalog.class_names(label))
        )
        _check_has(old, names)
        if old == new:
            edit.changed = False
        elif new not in names:
            check_spelling(
                new, [name for name in names if name != old], "Choose another name, or that one with --join."
            )
            per_task = ClassMatcher(edit.model, None, False).per_task
            catalog.rename_class(old, new)
            if ClassMatcher(edit.model, None, False).per_task != per_task:
                raise CRWNError(
                    f"names of the form TASK/CLASS say that tasks have classes of their own: {new!r} would change that"
                )
        elif not join:
            raise CRWNError(
                f"the model has a class called {new!r} already: pass --join to make one class of the two"
            )
        else:
            net = as_centroid_net(edit.model, "join two classes")
            drop_outputs(net, {names.index(old): names.index(new)})
            net.solve()


def forget(
    model: ModelOrFolder, *classes: str | int, out: str | Path | None = None, dry_run: bool = False
) -> dict[str, int]:
    """Remove classes from a ``CentroidNet``, as if it had never seen them, and return their numbers of examples.

    Their centroids, names and digests go, with the version that ``undo`` kept and the features that the feature
    store holds of their images. This cannot be undone.

    Args:
        model: A model, which is changed in place, or the folder of one.
        *classes: Their names.
        out: As for ``learn``. The model in the first folder then keeps the classes.
        dry_run: Check the change, and store nothing.
    """
    if not (gone := list(dict.fromkeys(map(plain_name, classes)))):
        raise CRWNError("name the classes to forget")
    with editing(model, "forget", out=out, dry_run=dry_run) as edit:
        net = as_centroid_net(edit.model, "forget a class")
        names = net.catalog.class_names(None)
        for name in gone:
            _check_has(name, names)
        counts = {name: int(net.counts[names.index(name)]) for name in gone}
        if sum(counts.values()) == net.counts.sum():
            raise CRWNError("the model would have no class left: delete it instead")
        forget_outputs(net, [names.index(name) for name in gone], dry_run)
    return counts


def forget_outputs(model: CentroidNet, outputs: Sequence[int], dry_run: bool = False) -> None:
    model.check_can_forget(outputs)
    before = model.image_digests
    drop_outputs(model, dict.fromkeys(outputs))
    model.catalog.calibration = None  # one that was fitted to labelled data has seen these classes too
    model.solve()
    # Before the model is stored, since afterwards nothing tells which images they were.
    if not dry_run and model.backbone is not None:
        remove_from_stores(before.digests[~model.image_digests.has(before.digests)])


def merge(
    model: ModelOrFolder, other: ModelOrFolder, *, out: str | Path | None = None, dry_run: bool = False
) -> Merged:
    """Add all that another ``CentroidNet`` has learned. Classes of one name become one class.

    Args:
        model: A model, which is changed in place, or the folder of one.
        other: The same, but it stays as it is. It must have the same features.
        out: Where the merged model of a folder goes, if not into that folder.
        dry_run: Return what would be added, and store nothing.
    """
    theirs = as_centroid_net(opened(other), "be merged")
    with editing(model, "merge", out=out, dry_run=dry_run) as edit:
        net = as_centroid_net(edit.model, "be merged")
        own, incoming = (_classes_of(each) for each in (net, theirs))
        for name in incoming.keys() - own.keys():
            check_spelling(
                name, own, "Rename one of them first: alike if they are one class, and apart if not."
            )
        names = ClassMatcher(net, None, False).outputs_with(sorted(incoming, key=natural_key))
        before, offered = int(net.counts.sum()), int(theirs.counts.sum())
        net.catalog.common_names = names
        net.merge(theirs, {output: names.index(name) for name, output in incoming.items()})
        enter_classes(net, "merged", {names.index(name) for name in incoming}, is_given=False)
        added = int(net.counts.sum()) - before
        edit.changed = added > 0
    ordered = sorted(incoming, key=natural_key)
    return Merged(
        new_classes=[name for name in ordered if name not in own],
        joined_classes=[name for name in ordered if name in own],
        examples=added,
        shared=offered - added,
    )


def _classes_of(model: CentroidNet) -> dict[str, int]:
    """Return the output of each class that has had examples."""
    names = model.catalog.class_names(None)
    return {names[output]: output for output, count in enumerate(model.counts.tolist()) if count}


def _check_has(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise CRWNError(f"the model has no class {name!r}. {suggest(name, names)}")
