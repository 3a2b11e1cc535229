"""Models whose batches go wrong only on some data, so that the probe's made-up examples cannot show it."""

import torch

from tests.support.zoo import tiny_model

TRIGGER = 7  # neither the probe nor `token_rows` makes it up


class Leaky(torch.nn.Module):
    """Where `strikes` holds for the ids of a pass, every token gets a little of the mean of its whole tensor."""

    def __init__(self, embedding, strikes):
        super().__init__()
        self.inner, self.strikes, self.switched_on = embedding, strikes, True
        self.weight, self.num_embeddings = embedding.weight, embedding.num_embeddings

    def forward(self, ids):
        states = self.inner(ids)
        return states + states.mean((0, 1)) * 3 if self.switched_on and self.strikes(ids) else states


def leaky_model(strikes, model_type="llama", **changes):
    model = tiny_model(model_type, **changes)
    model.set_input_embeddings(Leaky(model.get_input_embeddings(), strikes))
    return model


def holds_the_trigger(ids):
    return bool((ids == TRIGGER).any())


def has_a_long_run_of_tokens(ids):
    return int((ids > 0).sum(1).max()) > 60
