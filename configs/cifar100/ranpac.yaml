# RanPAC, without its adapting of the backbone on the first task.
strategy: ClosedForm
model: {name: RanPAC, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
