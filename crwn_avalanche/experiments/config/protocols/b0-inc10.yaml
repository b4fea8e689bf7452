# Tasks of 10 classes each.
increment: 10
order_seed: seed
measures: [final_accuracy, average_incremental_accuracy]
