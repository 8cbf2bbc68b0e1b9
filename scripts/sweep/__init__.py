"""Hold a tiny model of every transformers architecture, or of every PEFT method, to plain torch."""
