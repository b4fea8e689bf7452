# The whole network, trained on all classes at once: the upper bound of those that learn.
strategy: {name: MTL, joint: true}
model: {name: SharedNet, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.00001, head_lr: 0.01, schedule: cosine, warmup_steps: 5, epochs: 1, batch_size: 24}
