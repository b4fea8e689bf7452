# A task for each domain: gains on every batch norm of a frozen ResNet-18 and in all its kernels, and a head.
name: pacs-contexts
strategy: {name: CRWN}
model: {name: ModulatedNet, network: timm/resnet18.a1_in1k, kernels: 17, gain_storage: float16, head_scale: 0.4}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.02, beta1: 0.7, schedule: linear, warmup_steps: 25, epochs: 3, batch_size: 32}
