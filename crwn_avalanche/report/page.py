"""The public name of ``write_report``, which reads run folders and so lies among the experiments."""

from crwn_avalanche.experiments.pages.page import write_report

__all__ = ["write_report"]
