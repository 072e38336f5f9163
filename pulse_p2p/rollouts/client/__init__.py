"""`Rollouts`, the trainer's side of the gateway. None of this needs torch.

rollouts    the public class
groups      a request's body, and the group of rollouts that its reply becomes
connection  HTTP on a thread of its own: waiting out trouble, rewards, and news of the swarm
batches     many prompts at once, handed out as they finish
pace        how many of those to have under way
tally       the figures for the trainer's log, and the record of what was handed out
"""

from pulse_p2p.rollouts.client.connection import Overlong
from pulse_p2p.rollouts.client.groups import Group, Rollout
from pulse_p2p.rollouts.client.rollouts import Rollouts

__all__ = ["Group", "Overlong", "Rollout", "Rollouts"]
