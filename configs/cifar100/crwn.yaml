# Ridge regression on the backbone's last four blocks and on squared random projections of the last.
strategy: ClosedForm
model: {name: ClosedFormNet, encoder: squares, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
