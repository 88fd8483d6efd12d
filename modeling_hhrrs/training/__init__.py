"""Training: the trainer, its arguments and recipes, and `run_training`, which is `hhrrs train` as a function."""
