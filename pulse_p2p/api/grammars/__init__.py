"""Structured output: which tokens may come next, so that a choice keeps to a grammar.

masks       the tokens that a grammar allows, for the sampler and the checker
process     runs llguidance, where a hostile grammar can neither crash nor stall a server
"""
