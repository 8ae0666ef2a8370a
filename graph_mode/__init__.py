"""What graphs add to trees: shared references, structure updates and filters as prefixes."""
