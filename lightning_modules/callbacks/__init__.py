"""The callbacks that every run has, and the one behind --wandb=true."""
