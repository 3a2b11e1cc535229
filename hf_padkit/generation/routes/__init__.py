"""The ways of decoding a batch, each of which the engine steps through."""
