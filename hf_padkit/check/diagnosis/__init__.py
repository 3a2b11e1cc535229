"""How far a batch is from the single runs, why, and in which module."""
