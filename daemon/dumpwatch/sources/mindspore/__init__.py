"""MindSpore's own dumps: tensor files, `statistic.csv`, Ascend's files, and the graph files beside them."""
