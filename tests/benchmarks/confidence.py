"""Calibration and the flag for unknown images: python confidence.py CIFAR100_FOLDER RUN...

A run that has learned every class gives the expected calibration error. One that was cut short, as by
--tasks 5, also shows how well its best score tells the classes that it knows from the others.
"""

import sys

import torch
from torchmetrics.functional.classification import binary_auroc, multiclass_calibration_error

from crwn_avalanche import SplitClasses, load

tests = SplitClasses(sys.argv[1], 1).data.test[0]
for run in sys.argv[2:]:
    model = load(run)
    with torch.no_grad():
        scores = torch.cat([model(tests.inputs(rows)) for rows in torch.arange(len(tests)).split(500)])
    known = model.counts[tests.targets] > 0
    probabilities = model.catalog.probabilities(scores)[known]
    error = multiclass_calibration_error(probabilities, tests.targets[known], scores.shape[1], n_bins=15)
    flagged = model.catalog.calibration.is_unknown(scores).float()
    print(f"{run}: calibration error {error:.4f}; {flagged[known].mean():.1%} of known images flagged")
    if not known.all():
        area = binary_auroc(scores.amax(1).argsort().argsort() / len(scores), known.long())
        print(
            f"  {flagged[~known].mean():.1%} of unknown images flagged; area under the ROC curve {area:.3f}"
        )
