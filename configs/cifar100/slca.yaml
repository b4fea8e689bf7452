# SLCA: the whole network learns slowly, and the head is aligned after each task.
strategy: CRWN
model: {name: SLCA, backbone: facebook/dinov2-small, backbone_crop: false}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.00001, head_lr: 0.0003, schedule: cosine, warmup_steps: 5, epochs: 1, batch_size: 24}
