"""verl's trainer mode `pulse`, in which volunteers make the rollouts and every GPU trains.

    trainer.v1.trainer_mode=pulse +trainer.v1.pulse.home=my-run

plugin   the entry point that verl loads
trainer  the mode's settings, and the buffer from which it takes each batch
engine   the checkpoint engine, which publishes from the actor's rank 0
replica  the rollout replica, and the client that agent loops call
server   the Ray actor behind that replica, which holds the `Rollouts`; it needs no verl

The gateway listens on loopback in rank 0's process, and the server runs on the same machine. The
rest of the cluster reaches it through Ray, so no port is opened for requests.
"""

NAME = "pulse"  # of the trainer mode, the checkpoint engine and the rollout replica
