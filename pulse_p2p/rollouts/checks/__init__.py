"""Spot checks: is a volunteer's reply what the run's versions would have made of this request?

These need torch and transformers. protocols/checks.md has the method.

process     runs the verifier apart from a trainer
verifier    takes replies through the steps below, and leaves the verdict to core/verdicts.py
claims      what can be checked exactly: the prompt, the text and the ending
tracks      which version read each token of a choice
passes      our model's logits for those tracks, version by version, through a cache
forward     one pass over a slice of tokens, for any architecture
rounding    makes the model compute as an 8-bit volunteer's does
routing     makes a mixture use the experts that its volunteer reports
readings    how far each claimed token is from those logits
scores      the sums over a vocabulary that those readings need
truncation  which tokens an honest top-k, top-p or min-p surely kept, and may have kept
noise       how far rounding moves the logits between two honest machines
devices     where there is room for all that
"""
