"""The parts that several transforms have in common."""
