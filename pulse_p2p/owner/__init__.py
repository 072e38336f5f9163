"""What a run's owner does with its keys: publish versions, steer the run, and delete it.

Start with `publish`, which appends a version. None of this needs a node to be running.
"""
