"""The Trainer mixin, loss weighting and metrics."""
