"""What a run stores and how it is read back: config, results, tables and the folder that holds them."""
