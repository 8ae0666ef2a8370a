"""From the journal to the report, and from that to text."""
