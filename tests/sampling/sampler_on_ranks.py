"""Run on two processes by test_sampler.py. Writes the batches that each way of sharding gave in two epochs."""

import json
import sys
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import torch.distributed
from accelerate import Accelerator
from torch.utils.data import DataLoader

from hf_padkit import LengthGroupedBatchSampler, LengthGroupedStream

LENGTHS = np.random.default_rng(0).integers(1, 60, 101)


def loader_of(sampler):
    return DataLoader(range(len(LENGTHS)), batch_sampler=sampler, collate_fn=torch.tensor)


def two_epochs(loader, set_epoch=None):
    epochs = []
    for epoch in range(2):
        if set_epoch:
            set_epoch(epoch)
        epochs.append([batch.tolist() for batch in loader])
    return epochs


def row_numbers(rows):
    return torch.tensor([number for _, number in rows])


def resumed_epoch(accelerator, epoch):
    sampler, resumed = (LengthGroupedBatchSampler(LENGTHS, max_batch_tokens=200) for _ in range(2))
    before, after = accelerator.prepare(loader_of(sampler), loader_of(resumed))
    before.set_epoch(epoch)
    seen = list(islice(before, 3))
    resumed.load_state_dict(sampler.state_dict(batches_done=3))
    after.set_epoch(epoch)
    return [batch.tolist() for batch in seen + list(after)]


def main():
    built_early = LengthGroupedBatchSampler(LENGTHS, batch_size=8)
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    with warnings.catch_warnings(record=True, action="always") as caught:
        LengthGroupedBatchSampler(LENGTHS, batch_size=8)
    report = {"warning": str(caught[0].message)}
    warnings.filterwarnings("error", module=__name__)

    sampler = LengthGroupedBatchSampler(LENGTHS, max_batch_tokens=200, rank=rank)
    report["plain"] = two_epochs(loader_of(sampler), sampler.set_epoch)
    rows = [([0] * length, number) for number, length in enumerate(LENGTHS)]
    stream = LengthGroupedStream(rows, max_batch_tokens=200, buffer_size=30, rank=rank)
    loader = DataLoader(stream, batch_size=None, num_workers=2, collate_fn=row_numbers)
    report["stream"] = two_epochs(loader, stream.set_epoch)

    accelerator = Accelerator(cpu=True)
    samplers = {
        "built before the process group": built_early,
        "batch size": LengthGroupedBatchSampler(LENGTHS, batch_size=8),
        "token cap": LengthGroupedBatchSampler(LENGTHS, max_batch_tokens=200),
        "padding-free": LengthGroupedBatchSampler(LENGTHS, max_batch_tokens=200, padding_free=True),
        "prepared though it has a rank": LengthGroupedBatchSampler(LENGTHS, batch_size=8, rank=rank),
        "prepared though it has both": LengthGroupedBatchSampler(LENGTHS, batch_size=8, num_replicas=2, rank=rank),
    }
    for name, sampler in samplers.items():
        loader = accelerator.prepare(loader_of(sampler))
        promised = len(loader)
        report[name] = two_epochs(loader)
        assert promised == len(report[name][1]), name
    report["resumed"] = [resumed_epoch(accelerator, epoch) for epoch in range(2)]
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
