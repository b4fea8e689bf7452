# One network, fine-tuned on task after task, with a head for each.
name: pacs-naive
strategy: {name: Naive}
model: {name: NetworkBaseline, method: shared, network: timm/resnet18.a1_in1k, head_scale: 100}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.0001, beta1: 0.7, schedule: linear, warmup_steps: 25, epochs: 3, batch_size: 32}
