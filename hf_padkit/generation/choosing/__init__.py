"""From the logits of a step to each prompt's next token, as its single run would choose it."""
