"""Tasks from folders of images, with the tables that lie among them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche._utils.text import counted
from crwn_avalanche.data.images import list_folders, natural_key, plain_name, warn_of_left_out
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import SplitsByTask, reads
from crwn_avalanche.data.sources.annotations import CURE, join_tables, read_annotations
from crwn_avalanche.data.sources.files import Entry, tasks_of
from crwn_avalanche.data.sources.manifest import levels_of
from crwn_avalanche.data.sources.npz import read_npz
from crwn_avalanche.data.splits import sound_held_out, split_named, splits_among

_LAYOUTS = (
    "Use task/class/image, task/train/class/image or train/task/class/image, "
    "or a CSV file with the columns path and label."
)


@reads("folder", lambda given: isinstance(given, Path) and given.is_dir(), last=True)
def read_folder(root: Path, options: Options) -> SplitsByTask:
    """Read the tasks under ``root``. Without a level for tasks there is one."""
    files, others = list_folders(root)
    if not files and any(path.suffix.lower() == ".npz" for path in others):
        return read_npz(root, options)
    if not files:
        raise CRWNError(f"there are no images in {root}. {_LAYOUTS}")
    tables = (
        {} if options.prefer_folders and len(files) > 1 else read_annotations(root, files, others, options)
    )
    layout = _Layout(root, files, options)
    used = {path: entries for path, entries in tables.items() if entries}
    listed = layout.complete(join_tables(used))
    entries = [entry for entry in listed if entry.label is not None] + layout.unlisted(listed, list(used))
    warn_of_left_out(root, [path for path in others if path not in tables])
    if (unlabelled := sum(map(len, files.values())) - len({entry.file for entry in entries})) > 0:
        warn(f"in {root}, left out as unlisted or without a label: {counted(unlabelled, 'image')}")
    # One table of one folder gives the same task as when its own path is given.
    name = next(iter(used)).stem if listed and len(used) == len(files) == 1 else root.resolve().name
    return tasks_of(entries, root, plain_name(name), options)


class _Layout:
    """What the names of the folders say about the images in them."""

    def __init__(self, root: Path, files: Mapping[Path, Sequence[str]], options: Options) -> None:
        self.root, self.options = root, options
        self.files = {os.path.normpath(folder): names for folder, names in files.items()}
        self.levels = {folder: levels_of(folder, root) for folder in self.files}
        if all(len(names) > 1 and names[-1].lower() == "images" for names in self.levels.values()):
            self.levels = {folder: names[:-1] for folder, names in self.levels.items()}  # as in Tiny ImageNet
        if list(files) == [root]:  # the images of one class
            self.levels = {folder: [plain_name(root.resolve().name)] for folder in self.files}
        # The last level is a class where it can be, since a train is also a vehicle.
        self.splits = splits_among({name for names in self.levels.values() for name in names[:-1]})

    def complete(self, listed: list[Entry]) -> list[Entry]:
        """Add what the folders say to the entries of tables. Return none if the tables add nothing."""
        folders = [_folder_of(entry) for entry in listed]
        labels = {(folder, e.label) for folder, e in zip(folders, listed, strict=True) if e.label is not None}
        classes = {names[-1] for names in self.levels.values() if names}
        named = len(classes) > 1 and classes <= set(map(plain_name, self.options.class_names or ()))
        if labels and not named and not self._are_classes(labels):
            splits = {folder: self._split_of(folder) for folder in set(folders)}
            completed = [e._replace(split=e.split or splits[f]) for f, e in zip(folders, listed, strict=True)]
        else:
            # Numbers and the folders' own names give way to the folders. Other names are the table's to give.
            renamed = {} if named else {f: label for f, label in labels if isinstance(label, str)}
            renamed = {folder: label for folder, label in renamed.items() if label != self.levels[folder][-1]}
            places = self._places(set(folders) & self.files.keys())
            adds_tasks = any(e.task not in (None, *self.levels.get(_folder_of(e), ())) for e in listed)
            if not (renamed or adds_tasks or any(entry.split for entry in listed)):
                return []
            completed = [
                Entry(e.file, renamed.get(f, place.label), place.task or e.task, e.split or place.split)
                for f, e in zip(folders, listed, strict=True)
                for place in [places.get(f, e)]
            ]
        for entry in completed:
            if entry.label is None and entry.split != "test":
                raise CRWNError(f"{entry.file} is listed, but no table gives its label. {CURE}")
        return completed

    def unlisted(self, listed: list[Entry], tables: Sequence[Path]) -> list[Entry]:
        """Label by their folders the images of the splits that no table lists."""
        known, listed_in = {entry.file for entry in listed}, set(map(_folder_of, listed))
        covered = {entry.split or "train" for entry in listed}
        has_validation = any(split == "valid" for split, _ in self.splits.values())
        folders = []
        for folder, levels in self.levels.items():
            split = self._split_of(folder) or "train"
            if split == "test" and len(levels) == 1 and (listed or has_validation):
                continue  # a competition's test images, whose labels are secret
            if split not in covered:
                folders.append(folder)
            elif folder not in listed_in:
                raise CRWNError(f"{tables[0]} lists images, but no table lists those in {folder}. {CURE}")
        rest = {
            f: [file for name in self.files[f] if (file := _joined(f, name)) not in known] for f in folders
        }
        places = self._places([folder for folder in folders if rest[folder]])
        entries = [place._replace(file=file) for folder, place in places.items() for file in rest[folder]]
        # By file name before class: numbered files keep the order of the data set that they came from.
        return sorted(entries, key=lambda entry: natural_key(entry.file.rpartition(os.sep)[2]))

    def _are_classes(self, labels: Collection[tuple[str, object]]) -> bool:
        """Return whether each folder has one label, which its sibling folders do not have."""
        if not all(self.levels.get(folder) for folder, _ in labels):
            return False
        if all(self.levels[folder][-1] == str(label) for folder, label in labels):
            return True
        siblings = {(tuple(self.levels[folder][:-1]), label) for folder, label in labels}
        return len({label for _, label in labels}) > 1 and len(labels) == len(dict(labels)) == len(siblings)

    def _split_of(self, folder: str) -> str | None:
        """Return the split that a folder lies in, or is if it does not hold a class."""
        levels = self.levels.get(folder, []) if list(self.levels) != [os.path.normpath(self.root)] else []
        above = [self.splits[name][0] for name in levels[:-1] if name in self.splits]
        if above or not levels:
            return next(iter(above), None)
        return split_named(levels[-1]) if sound_held_out(levels[-1:]) else None

    def _places(self, folders: Collection[str]) -> dict[str, Entry]:
        """Return the class, task and split of each folder, with one of its files."""
        places = {folder: self._place(folder) for folder in self.files if folder in folders}
        self._check_classes([place for place in places.values() if place.split is None])
        first_of_task: dict[str | None, Entry] = {}
        for place in places.values():
            first, other = next(iter(places.values())), first_of_task.setdefault(place.task, place)
            if (place.task is None) != (first.task is None):
                other = first
            elif (place.split is None) == (other.split is None):
                continue
            raise CRWNError(f"{place.file} and {other.file} follow different layouts. {_LAYOUTS}")
        return places

    def _place(self, folder: str) -> Entry:
        image = _joined(folder, min(self.files[folder]))
        if not self.levels[folder]:
            raise CRWNError(f"{image} is in no class's folder. {_LAYOUTS}")
        *above, label = self.levels[folder]
        splits = [self.splits[name] for name in above if name in self.splits]
        tasks = [name for name in above if name not in self.splits]
        if len({rest for _, rest in self.splits.values()}) > 1:  # as in mnist_train beside svhn_train
            tasks = tasks or [rest for _, rest in splits if rest]
        if len(splits) > 1 or len(tasks) > 1:
            raise CRWNError(f"cannot tell the task and the class of {image}: it lies too deep. {_LAYOUTS}")
        return Entry(image, label, next(iter(tasks), None), splits[0][0] if splits else None)

    def _check_classes(self, places: Sequence[Entry]) -> None:
        """Refuse classes that are more likely splits, among folders that lie in no split."""
        if not self.options.check_names:
            return
        if held_out := sound_held_out({str(place.label) for place in places}):
            raise CRWNError(
                f"{self.root} has the folders {held_out} where the classes should be, but they sound like splits, "
                f"and nothing gives the labels of their images. {_LAYOUTS} If they are classes, set check_names "
                "to false."
            )
        if len(self.files) == len(places) == 1:
            (names,) = self.files.values()
            prefixes = {
                match[1] if (match := re.fullmatch(r"(\D+)\.\d+\.\w+", name)) else "" for name in names
            }
            if len(prefixes) > 1 and all(prefixes):
                raise CRWNError(
                    f"the images in {self.root} seem to have their classes in their names, such as "
                    f"{sorted(prefixes)[:2]}, where they are not read. {_LAYOUTS}"
                )


def _folder_of(entry: Entry) -> str:
    return os.path.dirname(entry.file) or "."  # noqa: PTH120


def _joined(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}{os.sep}{name}"
