# One network trained on all classes at once: the upper bound of the methods with gradients.
strategy: {name: MTL, joint: true}
model: {name: MLP, width: 512, depth: 1, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.003, schedule: linear, epochs: 5, batch_size: 128}
