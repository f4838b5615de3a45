"""Small training runs with known outcomes. The two `train_*` modules run under the peers' Pythons."""
