"""Counts the work of the passes whose results a user gets. Those by which padkit checks a model are left out."""

from hf_padkit.models.running_pass import running_pass


def record_inputs(module, of=lambda states: states.numel()):
    """Gives a list that receives `of` the module's first argument, for each pass."""
    seen = []

    def record(_, inputs):
        if not running_pass().is_a_check:
            seen.append(of(inputs[0]))

    module.register_forward_pre_hook(record)
    return seen


def positions_embedded_by(model):
    return record_inputs(model.get_input_embeddings())
