# A task for each domain: gains on every batch norm of a frozen ResNet-18 and in its first 12 kernels, and a head.
name: pacs-contexts
strategy: {name: CRWN}
model: {name: ModulatedNet, network: timm/resnet18.a1_in1k, kernels: 12, head_scale: 0.15}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.02, schedule: linear, warmup_steps: 10, epochs: 3, batch_size: 32}
