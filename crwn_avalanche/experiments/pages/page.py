"""Writing a report as one HTML page that needs no other file."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from crwn_avalanche import __version__
from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.experiments.compare.comparison import summarize
from crwn_avalanche.experiments.compare.files import write_tables
from crwn_avalanche.experiments.config.measures import MEASURES
from crwn_avalanche.experiments.pages.comparison import comparison_page
from crwn_avalanche.experiments.pages.gallery import Gallery
from crwn_avalanche.experiments.pages.run import run_page
from crwn_avalanche.experiments.pages.stored_run import StoredRun
from crwn_avalanche.experiments.run.outputs import own_outputs, write_outputs
from crwn_avalanche.models.base import ContinualModel


def write_report(folder: str | Path, columns: Sequence[str] | None = None) -> Path:
    """Write ``report.html`` and ``figures/`` into the folder of a run or a comparison.

    The data is read from where the run's config says; nothing is downloaded.

    Args:
        folder: A folder that ``crwn run`` or ``crwn compare`` wrote.
        columns: The keys of ``results.json`` that a comparison's table shows. Its files are then written anew too.

    Returns:
        The path of the page.
    """
    return write_page(user_path(folder), columns=columns)


def write_page(
    folder: Path,
    model: ContinualModel | None = None,
    data: TaskStream | None = None,
    columns: Sequence[str] | None = None,
) -> Path:
    """Write a report, from the run's model and data if they are in memory already."""
    is_comparison = (folder / "comparison.json").is_file()
    if not is_comparison and not (folder / "results.json").is_file():
        found = "has neither results.json nor comparison.json" if folder.is_dir() else "is not a folder"
        raise CRWNError(f"{folder} {found}: name the folder that `crwn run` or `crwn compare` wrote")
    if columns and not is_comparison:
        raise CRWNError(f"columns are for the table of a comparison, and {folder} holds one run")
    files: dict[str, bytes] = {}
    try:
        if columns:
            for key in columns:
                check_choice("a column", key, MEASURES)
            write_tables(folder, summarize(folder), columns)
        own_outputs(folder, ["report.html"])
        with using_threads(1):  # so that the numbers do not depend on the machine's cores
            run = None if is_comparison else StoredRun(folder, model, data)
            page = comparison_page(folder, files, columns) if run is None else run_page(run, Gallery(files))
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        html = templates.get_template("page.html.jinja").render(page=page, version=__version__)
        write_outputs(folder, {**files, "report.html": html.encode(errors="backslashreplace")})
    except OSError as error:
        raise CRWNError(f"cannot write the report in {folder}: {error}") from None
    return folder / "report.html"
