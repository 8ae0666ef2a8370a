"""What a checkpoint holds: arrays and plain values by path, in objects or in a source."""
