"""The Backend interface in plain torch: the definition of each operation, and its constants."""
