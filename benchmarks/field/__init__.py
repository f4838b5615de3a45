"""Small training runs with the bugs and habits that people report, each with the verdict that it should get."""
