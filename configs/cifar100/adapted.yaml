# CentroidNet on a network whose gains the first task trains.
strategy: ClosedForm
model: {name: CentroidNet, backbone: facebook/dinov2-small, backbone_crop: false, adapt: gains}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.01, schedule: cosine, warmup_steps: 5, epochs: 1, batch_size: 24}
