# RanPAC, with its adapting of the network on the first task.
strategy: ClosedForm
model: {name: RanPAC, backbone: facebook/dinov2-small, backbone_crop: false, adapt: adaptformer, adapt_always: true}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
recipe: {optimizer: adam, lr: 0.008, schedule: cosine, warmup_steps: 5, epochs: 1, batch_size: 24}
