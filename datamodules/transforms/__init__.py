"""What is done to a batch of images: moves, colour changes and corruptions."""
