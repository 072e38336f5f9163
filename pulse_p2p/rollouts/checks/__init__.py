"""Spot checks: is a volunteer's reply what this version would have made of this request?

These need torch and transformers. docs/checks.md has the method.

claims      what can be checked exactly: the prompt, the text and the ending
passes      our model's logits for a reply, and how far BF16 arithmetic moves them
readings    how far each claimed token is from those logits
verifier    puts them together, and leaves the verdict to rollouts/core/verdicts.py
"""
