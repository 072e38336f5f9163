"""Four ways to serve the newest version. A node only fills the home; these read from it.

follow                  the loop that keeps a target at the newest version, or withdraws it
folders, hook           a Hugging Face folder for each version, and the volunteer's commands
host_copy               one version in host memory, and the verified changes to the next
engine, vllm, sglang    updating an inference engine over HTTP
outputs                 the above, put together for `node --out` and `node --engine`
placement, binding      writing the changes into a live torch model
subscriber              the same, for a program that owns the model
server                  the built-in OpenAI server
"""
