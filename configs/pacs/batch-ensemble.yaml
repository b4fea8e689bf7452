# Rank-one factors and a head for each task, on convolutions that the first task fine-tunes.
name: pacs-batch-ensemble
strategy: {name: BatchEnsemble}
model: {name: NetworkBaseline, method: batch-ensemble, network: timm/resnet18.a1_in1k, head_scale: 0.667}
data: {name: FolderTasks, path: PACS, size: 96}
recipe: {optimizer: adam, lr: 0.03, first_task_lr: 0.0008, beta1: 0.7, schedule: linear, warmup_steps: 25, epochs: 3, batch_size: 32}
