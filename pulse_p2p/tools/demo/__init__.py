"""Real RL at toy scale, for `pulse-p2p demo` and the scripts. None of it is a public interface.

task        arithmetic questions, and the reward for an answer
grpo        learning from groups of answers
models      a tiny model that needs no download, or one from Hugging Face
novice      the tiny model after a little training, which the demo starts from
warm        compiling the codec ahead of its use
trainer     the demo's trainer and gateway, as a process
cheat       a volunteer that runs 4-bit weights, for the gateway to catch
processes   starting processes, hearing from them, and ending them
show        the demo itself, which only directs the others and needs no torch
"""
