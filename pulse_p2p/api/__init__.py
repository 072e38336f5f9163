"""The HTTP API of `serve` and the gateway, and all that turns a request into tokens and back.

These need neither torch nor transformers:

structured  the fields that ask for a grammar, and the grammar that they mean
requests    what a client may ask
grammars/   which tokens a request for structured output allows
replay      a token's sampling mask and experts, packed
backend     what the app asks of whatever generates, and the events that it gets back
text        a choice's tokens as text, up to its stop string
replies     the events in OpenAI's shapes, whole or streamed
dialects/   the same requests and replies, as vLLM and SGLang spell them for trainers
app         the routes, the key and the limits
asgi        runs an app on a port
files       a version's small files, for those who hold no model

These need transformers:

tokenizer   a version's tokenizer and chat template
tools       tool calls, parsed from a choice's text

These need torch as well:

sampling    the one sampler: from logits to a token and its logprobs
seeded      its random draws, which a checker can repeat
"""
