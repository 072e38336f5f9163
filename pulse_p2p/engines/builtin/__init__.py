"""The built-in server: a model in this process, whose weights are updated in place.

A request travels through these in order:

server      answers the HTTP app and the volunteer, and takes each new version
scheduler   the model's thread: which requests start, and when the weights may change
task        one request on its way through the model: its rows, its draws and its events
outbox      carries those events to the event loop
batch       which rows read how many tokens in a step
rows        one sequence of tokens, and which versions have read it
prefixes    keeps what finished rows have read, for an episode's next turn
runner      the small interface of a back end, which only turns tokens into logits
cells       the accounts of a back end's cache
backends    opens torch or llama.cpp

The llama folder is the llama.cpp back end. These run a transformers model:

packed      any mix of rows in one pass, with one reserved cache
attention   the attention of such a pass
plain       the choices of one prompt in a pass, for the models that cannot be packed
experts     notes which experts of a mixture a pass uses
widening    speeds up half precision on a CPU without instructions for it

The sizing folder decides whether a model fits the machine, and how. `counts` holds the figures for
`status` and the metrics.
"""
