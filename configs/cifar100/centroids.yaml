# A few centroids for each class, and kernel ridge regression on them.
strategy: ClosedForm
model: {name: CentroidNet, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
