"""What to do about a shift: the diagnosis, the config and the plan. Nothing here holds state or needs a Trainer."""
