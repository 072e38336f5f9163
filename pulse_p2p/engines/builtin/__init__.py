"""The built-in server: transformers behind the OpenAI API, with its weights updated in place.

These need neither torch nor transformers, and the gateway uses them too:

requests    what a client may ask
backend     what the app asks of whatever generates, and the events that it gets back
replies     those events in OpenAI's shapes, whole or streamed
app         the routes, the key and the limits
counts      the figures for `status` and the metrics
text        a choice's tokens as text, up to its stop string

These need transformers:

tokenizer   a version's tokenizer and chat template: from a request to token ids, and back
tools       tool calls, parsed from a choice's text

These need torch as well:

sampling    from logits to a token and its logprobs
seeded      the sampler whose draws a gateway can check
widening    speeds up half precision on a CPU without instructions for it
plain       runs the model for one prompt, as transformers' `generate` does
paged       runs the model for many, on transformers' continuous batching
task        one job on its way through the model
scheduler   the model's thread: who runs when, and when the weights may change
loading     builds a model from a version
model       the backend, which is also the follow loop's target
"""
