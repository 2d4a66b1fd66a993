"""One rank of run.py's job. Every rank runs this same program: python rank.py RANK RANKS MEETING_FILE SEED"""

import json
import sys
import threading
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the checkout, which holds `lessons`

import torch
import torch.distributed as dist
from torch import Tensor

from lessons import lab
from lessons.worlds import CPU, Words
from nanorl import Learner, Rollouts, token_logprobs
from nanorl.engine import parallel
from nanorl.engine.batching import balance, map_rows


def main(rank: int, ranks: int, meeting: str, seed: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(meeting, ranks), rank=rank, world_size=ranks)  # type: ignore[attr-defined]
    world = Words(seed, words=8, length=40, stop=[7])
    batch = world.write(world.start, str(seed), size=1, groups=32)  # every rank holds the same whole batch
    batch = batch[batch.length.argsort(stable=True)]  # as when some prompts get short answers, and others long ones
    batch = replace(batch, advantage=batch.per_token(batch.score - batch.score.mean()))
    batch = replace(batch, weight=batch.acted / batch.acted.sum())  # the token mean, set before any cut
    policy = Learner(world.arch, world.start.get_parameter, CPU, lr=0.0, sharded=True)

    def backward(rows: Rollouts) -> Tensor:
        loss = -rows.weight * rows.advantage * token_logprobs(policy.model, rows)[0]
        loss.sum().backward()  # FSDP adds up the ranks' gradients, and leaves each rank its piece of the sum
        return loss

    def distance() -> float:
        """Of the sharded gradient from that of one process."""
        whole = [parallel.whole(p.grad, torch.float32, CPU) for p in policy.master.parameters() if p.grad is not None]
        policy.master.zero_grad()
        alone = -(batch.weight * batch.advantage * token_logprobs(world.start, batch)[0]).sum()
        return lab.error([torch.cat([g.flatten() for g in whole])], lab.gradient(alone, world.start))

    state = policy.tensors().values()  # the weights and AdamW's two moments
    results = {"share of the state": sum(parallel.piece(x).numel() for x in state) / sum(x.numel() for x in state)}
    map_rows(backward, batch, micro_batch_tokens=160)
    results["error of the library"] = distance()

    mine = batch[torch.tensor(parallel.share(len(batch)))]  # the usual way: equal row counts, and a mean of means
    backward(replace(mine, weight=mine.acted / mine.acted.sum() / ranks))
    results["error of a mean of means"] = distance()

    lengths = batch.length.tolist()
    plans = {"by rows": [parallel.share(len(batch), r) for r in range(ranks)], "by tokens": balance(lengths, ranks)}
    for name, plan in plans.items():
        results[f"heaviest load {name}"] = (
            max(sum(lengths[row] for row in rows) for rows in plan) * ranks / sum(lengths)
        )

    if rank == 0:  # one more micro-batch than the others. It takes milliseconds, when they take part.
        (extra := threading.Thread(target=backward, args=(mine,), daemon=True)).start()
        extra.join(2)
        print(json.dumps(results | {"hangs": extra.is_alive()}), flush=True)
    sys.stdin.read()  # until run.py ends the job


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
