# Streaming LDA.
strategy: ClosedForm
model: {name: SLDA, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
