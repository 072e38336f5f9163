"""A live model that moves between versions.

follow       the loop that decides when a folder, a model or an engine moves
live         `LiveModel`, which the server, `Subscriber` and the checker all move
subscriber   the public way to keep a model of your own at the newest version
host_copy    one version in host memory, and the verified changes that lead to another
stored       holds that copy, in memory or in a file
head_start   decodes a patch while the rest of it is on its way
binding      writes those changes into a torch model, in place
eight_bits   derives 8-bit weights from the published ones, block by block
coded        a weight that is held in those 8 bits, and computes like any other
cpu_kernel   multiplies by such a weight on a CPU
openmp       the threads that compute on a CPU
hollow       builds a transformers model around blanks, and fills them on its device
placement    where each tensor of a checkpoint goes in that model
loading      builds a transformers model from a version
differences  reads a config, and finds the changes that a running model or engine cannot take
tensors      tensors as flat bytes, and models without their wrappers
"""
