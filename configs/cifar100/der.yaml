# DER++: replay of 2,000 stored images and their logits.
strategy: {name: DER, mem_size: 2000, alpha: 0.1}
model: {name: MLP, width: 512, depth: 1, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.001, schedule: linear, epochs: 5, batch_size: 128}
