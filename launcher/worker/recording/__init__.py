"""What a rank records about compile and speed, and what it says while it waits."""
