"""A live model that moves between versions.

follow       the loop that decides when a folder, a model or an engine moves
live         `LiveModel`, which the server, `Subscriber` and the checker all move
subscriber   the public way to keep a model of your own at the newest version
host_copy    one version in host memory, and the verified changes that lead to another
head_start   decodes a patch while the rest of it is on its way
binding      writes those changes into a torch model, in place
eight_bits   derives 8-bit weights from the published ones, block by block
placement    where each tensor of a checkpoint goes in that model
loading      builds a transformers model from a version
differences  reads a config, and finds the changes that a running model or engine cannot take
tensors      tensors as flat bytes, and models without their wrappers
"""
