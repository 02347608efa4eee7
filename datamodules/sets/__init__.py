"""Sets of labelled images, and how they are split and cut into batches."""
