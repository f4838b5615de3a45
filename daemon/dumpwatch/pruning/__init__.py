"""How large a dump is, and deleting its old iterations where the configuration asks for that."""
