# A first task of 50 classes, and then tasks of 10.
first_task: 50
increment: 10
order_seed: seed
measures: [final_accuracy, average_incremental_accuracy]
