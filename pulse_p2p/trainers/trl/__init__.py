"""TRL's two GRPO trainers, with rollouts from volunteers.

on_policy     `rollout_func`, for `GRPOTrainer`
asynchronous  `AsyncGRPOTrainer`
loop          its part that runs in TRL's rollout process
samples       the queue between the two, which paces the loop and discards what is unfit
cpu           the attention that it needs, for machines without TRL's GPU kernel
"""

from pulse_p2p.common.releases import require_supported

require_supported("trl")
