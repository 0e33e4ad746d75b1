"""Run as a script: two gloo processes score uneven shares of three videos, and print what each computes."""

import json
import os
import sys
import warnings

import torch.distributed as dist

from mev_wan.evaluation import Judgement, mev_metrics

answers, rendezvous = json.loads(sys.argv[1]), sys.argv[2]
warnings.simplefilter("ignore")  # a rank with no videos computes before any update
child = os.fork()  # after the imports, which are most of the cost
rank = int(child == 0)
dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
judgements = [Judgement.from_answer(answer, len(answer["event_execution"])) for answer in answers]
for cut in (2, 3, 0):
    metrics = mev_metrics()
    for judgement in (judgements[:cut], judgements[cut:])[rank]:
        metrics.update([judgement])
    os.write(1, json.dumps({name: float(value) for name, value in metrics.compute().items()}).encode() + b"\n")
dist.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
