# A fine-tuned copy of the whole network for each task.
name: pacs-copies
strategy: {name: MTL}
model: {name: NetworkBaseline, method: copy, network: timm/resnet18.a1_in1k, head_scale: 12.5}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.0008, beta1: 0.7, schedule: linear, warmup_steps: 25, epochs: 3, batch_size: 32}
