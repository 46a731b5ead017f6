"""Plots, warnings, the HTML report, and what goes to wandb and TensorBoard."""
