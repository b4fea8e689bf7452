# A binary mask on the frozen network's convolutions for each task, and a head.
name: pacs-supsup
strategy: {name: SupSup}
model: {name: NetworkBaseline, method: supsup, network: timm/resnet18.a1_in1k, head_scale: 33.3}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.0003, beta1: 0.7, schedule: linear, warmup_steps: 25, epochs: 3, batch_size: 32}
