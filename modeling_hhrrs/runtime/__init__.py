"""What training and inference share: loading a checkpoint, processes, memory and logging."""
