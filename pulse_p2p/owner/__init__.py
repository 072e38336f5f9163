"""The commands that steer a run or delete it."""
