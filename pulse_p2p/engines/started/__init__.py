"""A vLLM that the node starts, watches and stops: `node --engine vllm --start-engine`.

launch      finds the command, and chooses its flags and environment
process     a program that cannot outlive the node, and why it ended
vllm        the engine, which is started whenever a version is due and none is running
"""
