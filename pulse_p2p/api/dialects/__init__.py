"""The engines' own ways to ask for tokens, which trainers use.

Each module reads its spelling into the one `Generation`, and writes the one stream of events back
in that spelling. Backends never learn which was used.

vllm        /inference/v1/generate, for verifiers, prime-rl and SkyRL
sglang      /generate, for slime and miles
companions  the other routes that those trainers call
"""
