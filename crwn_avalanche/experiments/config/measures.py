"""The keys of ``results.json`` that a table can show, with their titles."""

# Only some streams have these.
OF_PROTOCOLS = {
    "anytime_accuracy": "anytime %",
    "base_accuracy": "base %",
    "novel_accuracy": "novel %",
    "harmonic_accuracy": "harmonic %",
    "head_accuracy": "frequent %",
    "tail_accuracy": "rare %",
}
TITLES = {
    "final_accuracy": "final %",
    "average_incremental_accuracy": "average incremental %",
    "mean_accuracy": "mean of tasks %",
    **OF_PROTOCOLS,
    "learning_accuracy": "learning %",
    "max_forgetting": "max forgetting",
    "forgetting": "forgetting",
    "backward_transfer": "backward transfer",
    "forward_transfer": "forward transfer",
    "memory_bytes": "memory bytes",
    "parameters_per_task": "parameters a task",
    "bytes_per_task": "bytes a task",
    "shared_bytes": "shared bytes",
    "train_seconds": "training s",
    "encode_seconds": "encoding s",
}
# The last stands for a column for each task.
MEASURES = (*TITLES, "seen_accuracy")
