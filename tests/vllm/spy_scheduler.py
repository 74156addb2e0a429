"""vLLM's scheduler, with a JSON log line per step."""

import json
import os
from pathlib import Path

import torch
from vllm.v1.core.sched.scheduler import Scheduler

REPLAYS = []
original_replay = torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda graph: (REPLAYS.append(None), original_replay(graph))[1]


class SpyScheduler(Scheduler):
    def schedule(self, *arguments, **options):
        step = super().schedule(*arguments, **options)
        record = {
            "requests": len(step.num_scheduled_tokens),
            "cache_hits": sum(new.num_computed_tokens for new in step.scheduled_new_reqs),
            "preempted": len(step.preempted_req_ids or ()),
            "graph_replay_count": len(REPLAYS),
        }
        with Path(os.environ["SPY_LOG"]).open("a") as log:
            print(json.dumps(record), file=log)
        return step
