"""Find a named network's config in a folder or on the Hugging Face hub, and explain why the hub refused."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.features.backbones.base import library

# By the names of huggingface_hub's errors, the most specific first.
_CAUSES = {
    "GatedRepoError": "its repository is gated. Accept its terms on huggingface.co, and run `hf auth login`",
    "RevisionNotFoundError": "its repository has no such revision",
    "RepositoryNotFoundError": "the hub has no such repository. Check the name; a private one needs `hf auth login`",
    "OfflineModeIsEnabled": "it has not been downloaded, and HF_HUB_OFFLINE forbids that",
    "LocalEntryNotFoundError": "it has not been downloaded, and the hub cannot be reached or is set to offline",
}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a named network comes from.

    Attributes:
        name: A folder, a repository of the hub, or a name in timm's registry.
        config: The content of its ``config.json``; None for a name in timm's registry.
        asked: The revision that the user named after an ``@``.
        revision: The commit that the hub gave.
    """

    library: str
    name: str
    config: dict[str, Any] | None = None
    asked: str | None = None
    revision: str | None = None


def locate(name: str) -> Origin:
    if (file := user_path(name) / "config.json").is_file():
        return _origin(str(file.parent), file)
    if Path(name).is_absolute() or name.startswith((".", "~")):
        raise CRWNError(f"{name} is not a folder with a network's config.json and weights")
    if "/" not in timm_name(name):
        if not library("timm").is_model(timm_name(name)):
            raise CRWNError(
                f"timm has no model called {name!r}. Use a name such as 'timm/resnet18.a1_in1k' or "
                "'facebook/dinov2-small', a folder, or an nn.Module."
            )
        return Origin("timm", timm_name(name))
    library("transformers" if timm_name(name) == name else "timm")  # either brings the hub's client
    repository, _, asked = timm_name(name).partition("@")
    download = library("huggingface_hub").hf_hub_download
    file = Path(download(repository, "config.json", revision=asked or None))
    return dataclasses.replace(_origin(repository, file), asked=asked or None, revision=file.parent.name)


def timm_name(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


def _origin(name: str, file: Path) -> Origin:
    config = json.loads(file.read_bytes())
    return Origin("transformers" if "model_type" in config else "timm", name, config)


def cause_of(error: BaseException) -> str:
    """Return a phrase for why a network could not be opened. The libraries wrap the hub's errors in their own."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = {cls.__name__ for each in chain for cls in type(each).__mro__}
    said = [" ".join(str(each).split())[:300] for each in chain]
    known = next((cause for kind, cause in _CAUSES.items() if kind in kinds), None)
    return f"{known} ({said[-1]})" if known else said[0]
