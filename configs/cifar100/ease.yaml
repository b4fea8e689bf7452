# EASE: an adapter for each task.
strategy: CRWN
model: {name: EASE, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.008, schedule: cosine, warmup_steps: 5, epochs: 1, batch_size: 24}
