# Liu et al. (2022), ordered: the last class has a hundredth of the images of the first.
first_task: 50
increment: 10
order_seed: seed
imbalance: 0.01
measures: [average_incremental_accuracy, head_accuracy, tail_accuracy]
