"""Batches that are padded as a caller of `unpad` might pad them."""

import torch

from tests.support.zoo import token_rows

[BEGINNING] = token_rows([8], seed=3)
ROWS = [*token_rows([3, 14, 1]), *(BEGINNING + ending for ending in token_rows([2, 5], seed=1))]
WIDTH = 17


def padded(rows, side="both", fill=0):
    mask = torch.zeros(len(rows), WIDTH, dtype=torch.int64)
    for at, row in enumerate(rows):
        start = {"right": 0, "left": WIDTH - len(row), "both": (WIDTH - len(row) + at % 2) // 2}[side]
        mask[at, start : start + len(row)] = 1
    ids = torch.full_like(mask, fill).masked_scatter(mask.bool(), torch.tensor([t for row in rows for t in row]))
    return {"input_ids": ids, "attention_mask": mask}


def labelled(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
