"""Collators as people write them by hand, right by default, with a switch for each usual mistake."""

import torch


def padding(side="right", pad=0, *, mask="right", first_position=None, labels=None, order=list):
    """`mask` is "right", "ones", "inverted" or None. `labels` is a function of the ids and the true mask."""

    def collate(rows):
        rows = order([row["input_ids"] for row in rows])
        width = max(map(len, rows))

        def fill(values, filler):
            gap = [filler] * (width - len(values))
            return gap + values if side == "left" else values + gap

        ids, real = torch.tensor([fill(row, pad) for row in rows]), torch.tensor([fill([1] * len(r), 0) for r in rows])
        batch = {"input_ids": ids}
        if mask:
            batch["attention_mask"] = {"right": real, "ones": torch.ones_like(real), "inverted": 1 - real}[mask]
        if first_position is not None:
            batch["position_ids"] = (real.cumsum(1) - 1).clamp(min=0) + first_position
        if labels:
            batch["labels"] = labels(ids, real)
        return batch

    return collate


def by_position(ids, real):
    return ids.masked_fill(real == 0, -100)


def without_first(ids, real):
    return by_position(ids, real).masked_fill(real.cumsum(1) == 1, -100)


def flattening(*, first_position=0, hides_first_labels=True, **extra):
    def collate(rows):
        rows = [row["input_ids"] for row in rows]
        batch = {"input_ids": torch.tensor([[token for row in rows for token in row]])}
        places = torch.cat([torch.arange(len(row)) for row in rows])[None]
        batch["labels"] = batch["input_ids"].masked_fill((places == 0) & hides_first_labels, -100)
        if first_position is not None:
            batch["position_ids"] = places + first_position
        return batch | {name: torch.ones_like(places) if name == "attention_mask" else v for name, v in extra.items()}

    return collate


def targets(pad=-100, change=lambda labels: labels):
    def collate(rows):
        width = max(len(row["labels"]) for row in rows)
        labels = torch.tensor([row["labels"] + [pad] * (width - len(row["labels"])) for row in rows])
        return padding()(rows) | {"labels": change(labels)}

    return collate
