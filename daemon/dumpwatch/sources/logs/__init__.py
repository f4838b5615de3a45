"""The logs that jobs write anyway: TensorBoard's event files, MindSpore's summaries and the Trainer's state."""
