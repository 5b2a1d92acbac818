"""What the replicas of a step exchange, and what each has of its own."""
