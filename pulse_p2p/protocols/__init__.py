"""Signed records, trust rules, messages and the scheduler. No I/O and no clock."""
