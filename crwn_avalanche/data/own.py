"""Task streams from users' folders, files and datasets. Nothing here needs Avalanche."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crwn_avalanche.data import idx
from crwn_avalanche.data.arrays import is_example, is_pair, source_of
from crwn_avalanche.data.assembly import build_stream
from crwn_avalanche.data.folders import read_folder
from crwn_avalanche.data.mnist import read_mnist
from crwn_avalanche.data.npz import read_npz
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Part, Tasks, select_tasks
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.data.transformed import named_transforms
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.seeding import derive_seed


def folder_stream(root: Path | str, options: Options) -> TaskStream:
    root = _existing(root)
    return build_stream(root.resolve().name, read_folder(root, options.task_order), options)


def npz_stream(path: Path | str, options: Options) -> TaskStream:
    path = _existing(path)
    return build_stream(path.resolve().name, read_npz(path, options), options)


def dataset_stream(train: Any, test: Any, options: Options) -> TaskStream:
    tasks = _read_datasets(_by_name(train), None if test is None else _by_name(test), options)
    return build_stream("DatasetTasks", tasks, options)


def transform_stream(base: Any, test: Any, transforms: Any, options: Options) -> TaskStream:
    steps = named_transforms(transforms)
    if not isinstance(base, Path | str):
        tasks = _read_datasets({"base": base}, None if test is None else {"base": test}, options)
        return build_stream("TransformTasks", tasks, options, steps)
    if test is not None:
        raise CRWNError("test goes with a base that is a dataset: a folder or a file holds its own test data")
    path = _existing(base)
    if path.is_file():
        tasks = read_npz(path, options)
    elif idx.find_files(path):
        splits = ({"base": (part.images, part.labels)} for part in read_mnist(path, num_classes=256))
        tasks = _read_datasets(next(splits), next(splits), options)
    else:
        tasks = read_folder(path)
    return build_stream(f"{path.resolve().name} (transformed)", tasks, options, steps)


def _existing(path: Path | str) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise CRWNError(f"{path} does not exist")
    return path


def _by_name(tasks: Any) -> dict[str, Any]:
    if isinstance(tasks, Mapping):
        return {str(name): data for name, data in tasks.items()}
    several = isinstance(tasks, list | tuple) and not is_pair(tasks) and not any(map(is_example, tasks[:1]))
    return {str(position): data for position, data in enumerate(tasks if several else [tasks])}


def _read_datasets(train: dict[str, Any], test: dict[str, Any] | None, options: Options) -> Tasks:
    if test is not None and test.keys() != train.keys():
        raise CRWNError(f"train has the tasks {list(train)}, but test has {list(test)}")
    tasks: Tasks = {}
    for name in select_tasks(list(train), options.task_order):
        for split, named in (("train", train), ("test", test)):
            if named is not None:
                seed, where = derive_seed(options.seed, name, split), f"the {split} data of task {name!r}"
                tasks.setdefault(name, {})[split] = Part.whole(source_of(named[name], options, seed, where))
    return tasks
