"""Putting volunteers to work: who may give work, who gets each request, and whose reply counts.

Three machines, each with `handle(event, now) -> actions`:

directory   on every node: which peer is the run's gateway, and where to reach it
worker      on a volunteer: which jobs to take, and when to send what they make
dispatcher  on the gateway: routing, failover, and which replies are checked; it follows the
            owner's `policy`, and keeps its volunteers in `roster` and its requests in `jobs`

None of them looks inside a job or a reply. protocols/work.md specifies what they send.
"""
